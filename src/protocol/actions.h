// What a ReplicaMachine has its shards do, on the thread that has made the call. An action with a
// `Result` is the last that the machine gives out until that has been reported.

#ifndef STAYLINE_PROTOCOL_ACTIONS_H_
#define STAYLINE_PROTOCOL_ACTIONS_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "events/event.h"
#include "protocol/audit.h"
#include "protocol/member_rules.h"
#include "protocol/reports.h"
#include "stayline/step.h"

namespace stayline::protocol {

namespace action {

// Ends the call.
struct Return {
  absl::Status status = {};
  // From Start and SettleContributions: the step as it is now, for shard 0.
  std::optional<StepInfo> step = {};
  bool moved = false;               // It runs in another quorum than the one that assigned it.
  bool audits_window = false;       // Its Commit is going to ask for a HashState.
  bool retries_non_finite = false;  // The step before it had a gradient that was not finite.
  StepOutcome outcome = {};         // From Commit.
  // Not OK if the replica is out of the job for good. It then makes no further call.
  absl::Status dismissal = {};
  bool holds_final_state = false;
  // From SettleContributions: what holds for all shards together.
  bool partly_averaged = false;
  bool makes_up = false;
};

// The life cycle of a quorum on a shard. A failure of an action here interrupts the quorum.

// Configures the groups for the quorum.
struct Connect {
  using Result = result::Done;
  QuorumSlot slot;
  absl::Duration heartbeat_timeout;
};

// Begins to serve the present state to the members that lack it.
struct Serve {
  using Result = result::Done;
};

// The quorum's first vote is over, and the program may change the state next.
struct EndHealing {};

// Aborts the step's operations, but goes on serving until the next Connect or Return.
struct BreakOff {
  std::string reason;
};

// The vote to finish comes next. No member is to wait for this one in an operation.
struct BeginFinish {};

struct Disconnect {};

// Hashes a window of the state, or else all of it.
struct HashState {
  using Result = result::Digest;
  std::optional<AuditWindow> window;
};

// With the other members, finds what differs. Gives kRanksDisagree, which names that.
struct CompareState {
  using Result = result::Done;
};

// Replacing the state: one of the two Open actions, and then the stages of Restore in their order.

struct OpenPeers {
  using Result = result::Done;
  std::vector<Rank> sources;
};

// Reads the file through. Gives kAborted if it is missing, and kCorrupt if it is damaged.
struct OpenCheckpoint {
  using Result = result::Done;
  Folder folder = Folder::kJob;
  Version version;
};

struct Restore {
  using Result = result::Done;
  enum class Stage : uint8_t {
    kCheck,      // That it fits. Nothing changes yet.
    kCopy,       // Optional: gets all of it into a second copy.
    kOverwrite,  // Fills the buffers.
    kLoad,       // Gives the rest to the hooks.
  };
  Stage stage = Stage::kCheck;
};

// Saving.

struct UseJobFolder {
  std::string path;
};

// Runs the hooks, and begins to read the state. A shard has one snapshot at a time. The program may
// compute meanwhile, but the state must stay as it is until AwaitSnapshot or Release.
struct BeginSnapshot {
  using Result = result::Snapshot;
  Version version;
  bool hashes = false;     // For a digest that the members compare.
  bool to_memory = false;  // The launcher's, if there is one and it has room.
  // It also begins to write a draft there, which goes on after the snapshot is over. A shard has
  // one such write at a time.
  std::optional<Folder> to_folder = {};
  int older_kept = 0;    // The checkpoints to verify in that folder.
  bool streams = false;  // The write is going to be awaited, and so needs no copy of the state.
  // The writing of a large state in the job's folder may be divided. With a `part` above 0 there is
  // no `to_folder`: the shard helps the leader if it can, and nothing more is heard of that.
  int part = 0;
  int parts = 1;
  bool at_once = false;   // The reading is over before the program goes on.
  bool optional = false;  // A shard declines if it would take too much of the time.
};

// Where there is no copy this waits for the disk, and fails the write once that has been idle for
// `patience`. The digest is never 0.
struct AwaitSnapshot {
  using Result = result::Digest;
  absl::Duration patience;
};

// The snapshot is sound, so the job may resume from the launcher's copy. Ends it.
struct KeepSnapshot {};

// Returns at `stage`, after `longest`, or once the disk has been idle for `patience`.
struct AwaitWrite {
  using Result = result::Write;
  WriteStage stage = WriteStage::kDrafted;
  absl::Duration longest;
  absl::Duration patience;
};

// These two let the write go on when it gets there. Neither waits.
struct PublishDraft {};

struct RemoveBefore {
  Version oldest_kept;
};

// Ends the write, and removes a draft that was not published.
struct EndWrite {};

// Lets go of what was opened, and drops the snapshot.
struct Release {};

// The rest are for shard 0 alone.

// Sends the replica's ballot to all members, and gets theirs and the sum of all tallies.
struct ExchangeBallots {
  using Result = result::Ballots;
  Ballot ballot;
  std::vector<int64_t> tally = {};  // As long as every other member's.
};

struct ListCheckpoints {
  using Result = result::Checkpoints;
  // A disk that takes longer counts as empty.
  absl::Duration patience = absl::InfiniteDuration();
};

// Asks the sampler about what the lighthouse's search has found, or is trying.
struct DescribeSamples {
  using Result = result::Samples;
  Step step;
  std::vector<BadSample> bad;
  std::optional<SampleRange> trial;
};

// Appends to the event log.
struct Record {
  Event event;
  bool logged = false;  // Its reason goes to the log too.
};

// These five keep a launcher informed, exactly.
struct MarkStepBegun {
  Step step;
  bool has_sampler = false;
  bool trial = false;
};

struct MarkCommitted {
  Step held;
};

struct MarkCheckpoint {
  Step step;
  Folder folder = Folder::kJob;
};

struct MarkFinishing {};

struct MarkEnded {
  enum class How : uint8_t { kDrained, kFinished, kTooLate };
  How how = How::kDrained;
  Step held = {};  // If it has finished.
};

// A launcher does these two itself: it tells the user how to resume from the last checkpoint, and
// removes the run's own folder once the program has ended well.
struct AdviseResume {};
struct RemoveRunFolder {};

}  // namespace action

using SharedAction =
    std::variant<action::Return, action::Connect, action::Serve, action::EndHealing,
                 action::BreakOff, action::BeginFinish, action::Disconnect, action::HashState,
                 action::CompareState, action::OpenPeers, action::OpenCheckpoint, action::Restore,
                 action::UseJobFolder, action::BeginSnapshot, action::AwaitSnapshot,
                 action::KeepSnapshot, action::AwaitWrite, action::PublishDraft,
                 action::RemoveBefore, action::EndWrite, action::Release>;
using ShardZeroAction =
    std::variant<action::ExchangeBallots, action::ListCheckpoints, action::DescribeSamples,
                 action::Record, action::MarkStepBegun, action::MarkCommitted,
                 action::MarkCheckpoint, action::MarkFinishing, action::MarkEnded,
                 action::AdviseResume, action::RemoveRunFolder>;
using Action = std::variant<SharedAction, ShardZeroAction>;

// An event at the start of `quorum`.
inline Event EventIn(const Quorum& quorum, Event::Kind kind, std::string reason) {
  const auto contributors = std::ranges::count_if(quorum.members, &Member::contributes);
  return {.kind = kind,
          .step = quorum.version.step,
          .quorum = quorum.id,
          .participants = static_cast<int>(contributors),
          .reason = std::move(reason)};
}

template <typename Kind>
concept HasResult = requires { typename Kind::Result; };

inline bool AwaitsResult(const SharedAction& action) {
  return std::visit([]<typename Kind>(const Kind&) { return HasResult<Kind>; }, action);
}

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_ACTIONS_H_
