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

// Where checkpoints go: the folder that the job was given, the run's own, and a subfolder of the
// first of those from which no run resumes unasked.
enum class Folder : uint8_t { kJob, kRun, kAside };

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
struct Close {};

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

  // Newest first.
  std::span<const Version> In(Folder folder) const {
    if (folder == Folder::kAside) return {};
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

using Report = std::variant<call::Open, call::SetInitialStep, call::Introduce, call::Start,
                            call::SettleContributions, call::Commit, call::AwaitChange,
                            call::Abandon, call::Close, result::Done, result::Digest,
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
