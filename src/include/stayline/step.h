// What a Manager says at the two ends of a step.

#ifndef STAYLINE_STEP_H_
#define STAYLINE_STEP_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"

#include "stayline/ids.h"

namespace stayline {

// Some of a step's samples, named in a way that does not depend on who is up: those from `begin` to
// `end` in the share that contributor number `share` gets when there are `shares` of them. `end`
// may lie beyond the share.
struct SampleRange {
  int shares = 0;
  int share = 0;
  int64_t begin = 0;
  int64_t end = 0;
  // If positive, it stands instead for one sample from elsewhere in the data: another for each
  // value.
  int control = 0;

  friend bool operator==(const SampleRange&, const SampleRange&) = default;
};

// What becomes of a training step that loses a member while it computes or contributes.
enum class LossPolicy : uint8_t {
  kRetry,     // The others take the step again.
  kHandBack,  // They finish it with their own shares, and the lost one goes back to the sampler.
  kMakeUp,    // They keep what they have computed, and split the lost share.
};

struct StepInfo {
  // Training steps committed so far. It jumps when the replica heals, so schedules and the end of
  // the loop should follow it rather than a counter of their own.
  Step number = {};
  QuorumId quorum = {};
  // In rank order.
  std::vector<ReplicaName> members = {};
  // This replica's position in `members`.
  Rank rank = {};
  // The members that share this step's work, in rising order. A joiner sits out its first step, so
  // that the others can compute while it heals, unless waiting for it is quicker; it still runs the
  // collectives and applies the result.
  std::vector<Rank> contributors = {};
  // Whether `rank` is among `contributors`.
  bool contributes = false;
  // This is the first step of a new quorum, so members and ranks may differ from the last step's.
  bool membership_changed = false;
  // This replica's state was replaced by its peers', or by a checkpoint, just now.
  bool healed = false;
  // True on one up-to-date member, which may log and save for all. It stays so while it is there.
  // While it is left out for being late, it is true on none.
  bool is_leader = false;
  bool read_only = false;
  // Which process of its replica this is. All else here is the same on every shard of a replica.
  int shard = 0;
  int shard_count = 1;
  // `healed`, and by a checkpoint that this replica has read itself.
  bool resumed = false;
  // This is a training step, and its LossPolicy is not kRetry.
  bool keepable = false;
  // Set if the step keeps failing, and this is a trial to find out why: its one contributor takes
  // these samples, and it will not commit. The Sampler sees to this and to the next.
  std::optional<SampleRange> trial = {};
  // Single samples that have been found to be bad, and are to be left out from this step on.
  std::vector<SampleRange> skipped = {};
  // How fast each of `contributors` is, in any unit. Empty if they are alike.
  std::vector<int> speeds = {};
  // From AwaitContributions: a member is lost, and its share has yet to be made up.
  bool incomplete = false;
};

struct Contribution {
  Rank rank = {};
  int64_t samples = 0;

  friend bool operator==(const Contribution&, const Contribution&) = default;
};

struct StepOutcome {
  // Apply the step if and only if this is true.
  bool committed = false;
  // Why not, otherwise.
  absl::Status reason = {};
  // The vote was counted, and a member's veto was in it.
  bool vetoed = false;
  // The members whose samples are in a committed step, and how many those are in all. The ranks
  // are those that StartStep gave.
  std::vector<Contribution> contributors = {};
  int64_t samples = 0;
  // Of a committed step: the sums of what all members have given to Manager::AddToTally.
  std::vector<int64_t> tally = {};
};

}  // namespace stayline

#endif  // STAYLINE_STEP_H_
