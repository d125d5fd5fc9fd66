// What a replica's shards tell its ReplicaMachine: the call that the program has made, and the
// result of each action. Every shard reports, and Combine makes one report of theirs.

#ifndef STAYLINE_PROTOCOL_REPORTS_H_
#define STAYLINE_PROTOCOL_REPORTS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "protocol/ballot.h"
#include "protocol/messages.h"
#include "protocol/vote.h"

namespace stayline::protocol {

// Where checkpoints are kept. If several have a version, it is read from the last.
enum class Folder : uint8_t {
  kAside,   // A subfolder of one of the next two, from which no run resumes unasked.
  kRun,     // The run's own.
  kJob,     // The one that the job was given.
  kMemory,  // The launcher's snapshots.
};

// How far a shard has come with a checkpoint that it writes in the background.
enum class WriteStage : uint8_t {
  kWriting,
  kDrafted,    // All is on the disk, under a name that no reader looks at.
  kPublished,  // Only after action::PublishDraft.
  kVerified,   // It has read the older checkpoints that are to stay.
  kOver,       // Only after action::RemoveBefore.
};

// Each call ends with an action::Return. Fields marked "shard 0" are not sent by the others.
namespace call {

// The first call. It waits for the lighthouse's welcome.
struct Open {
  std::string settings;    // Those that all shards must share, in words.
  absl::Duration timeout;  // Shard 0.
};

struct SetInitialStep {
  Step step;
};

// Comes once, before the first Start or Finish.
struct Introduce {
  Layout layout;
  std::vector<Handles> shards;
  std::vector<Folder> folders = {};                 // Shard 0. In the order in which to try them.
  bool awaits_first_replica = false;                // Shard 0.
  std::optional<int64_t> max_skipped_samples = {};  // Shard 0. Set if there is a sampler.
  size_t tally_size = 0;                            // Shard 0.
  uint32_t store = 0;                               // As in SnapshotVote.
};

// StartStep, StartReadOnlyStep or Finish, by the intent's kind.
struct Start {
  Intent intent;
  absl::Status stop = {};     // Of StopJob.
  bool whole = true;          // False if a program that finishes has changed its state on purpose.
  absl::Duration slack = {};  // Shard 0.
  LossPolicy on_loss = LossPolicy::kRetry;  // Shard 0.
};

// The step's contributions have come to an end, with `failure` or without. If a member is lost and
// the step is `keepable`, this returns in a quorum where they can be sent again.
struct SettleContributions {
  absl::Status failure;
  bool keepable = false;
  bool partly_averaged = false;  // An input of a contribution that has finished is gone.
  // It is not the contributions that have ended, but the exchange before a share is made up.
  bool makes_up = false;
  bool whole = true;  // Then: the state is still as the step's start has found it.
};

struct Commit {
  absl::Status error;
  Evidence evidence = {};
};

struct AwaitChange {
  absl::Duration timeout;  // Shard 0.
};

struct Abandon {
  enum class Whole : uint8_t { kNo, kIfAtStepStart, kYes };

  absl::Status reason;
  Whole whole = Whole::kIfAtStepStart;
  bool in_step = false;  // Shard 0.
};

// The Manager is being destroyed. Only shard 0 says so, and it may in the middle of another call.
struct Close {
  bool takes_actions = false;  // So a checkpoint that is being written can be completed.
};

}  // namespace call

namespace result {

struct Done {
  absl::Status status = {};
  uint64_t bytes = 0;     // Shard 0: of the state that is to be restored.
  std::string path = {};  // Shard 0: of the checkpoint's file.
};

struct Digest {
  absl::Status status = {};
  uint64_t digest = 0;
  uint32_t affordable_kib = 0;  // After a window: as in Ballot.
};

struct Snapshot {
  absl::Status status = {};  // An error of a hook.
  bool begun = false;        // An optional one may have been declined.
  bool in_memory = false;    // The launcher is going to hold it.
};

struct Write {
  absl::Status status = {};
  WriteStage stage = WriteStage::kWriting;
  absl::Duration idle = {};  // Since the disk last moved, if the awaited stage is not reached.
  std::vector<Version> whole = {};      // From kVerified on: those older checkpoints, newest first.
  std::string path = {};                // Shard 0.
  absl::Duration published_after = {};  // Shard 0.
  absl::Duration busy = {};  // Shard 0. Its time so far, less that of waiting for the machine.
};

// The rest answer actions that only shard 0 takes.

struct Ballots {
  absl::Status status = {};
  std::vector<Ballot> ballots = {};  // By rank.
  std::vector<int64_t> tally = {};
};

struct Checkpoints {
  absl::Status status = {};  // Of reading the job's folder.
  std::vector<Version> in_job_folder = {};
  std::vector<Version> in_run_folder = {};
  std::vector<Version> in_memory = {};

  // Newest first.
  std::span<const Version> In(Folder folder) const {
    if (folder == Folder::kAside) return {};
    if (folder == Folder::kMemory) return in_memory;
    return folder == Folder::kJob ? in_job_folder : in_run_folder;
  }
};

struct Samples {
  absl::Status status = {};
  std::vector<std::string> names = {};  // Of the bad samples.
  int64_t skipped = 0;                  // By the steps that have committed.
  int64_t share_size = 0;               // Of the share that a trial searches.
};

}  // namespace result

using Report =
    std::variant<call::Open, call::SetInitialStep, call::Introduce, call::Start,
                 call::SettleContributions, call::Commit, call::AwaitChange, call::Abandon,
                 call::Close, result::Done, result::Digest, result::Snapshot, result::Write,
                 result::Ballots, result::Checkpoints, result::Samples>;

// Completes "shard 1 is about to".
std::string Describe(const Report& report);

// The report of a whole replica, from those of its shards in their order. An error on any shard
// counts for all. kRanksDisagree if the shards have made different calls.
absl::StatusOr<Report> Combine(std::span<Report> reports);

// What any thread of any shard may ask, at any time.
struct Request {
  enum class Kind : uint8_t {
    kLeave,
    kStop,       // Leave, with `reason` as the error.
    kGpuFailed,  // The same, and the present quorum is of no more use.
    kShrinkOnly,
    kAllowJoiners,
  };

  Kind kind = Kind::kLeave;
  absl::Status reason = {};
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_REPORTS_H_
