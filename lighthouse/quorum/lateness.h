// Finds the members that hold the others up, and says what becomes of them (G11).
//
// Leaving a live replica out costs it only a heal, so that happens soon: once half the members have
// waited in a training step for as long as their Pace says. Ending it may tear a file that it is
// writing, so that waits for its whole timeout.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_LATENESS_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_LATENESS_H_

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/time/time.h"

#include "lighthouse/quorum/replica.h"
#include "lighthouse/quorum/settings.h"

namespace stayline::lighthouse {

// What a heal takes, going by the latest of `replicas`; 0 if none has healed.
absl::Duration HealTime(std::span<const Replica* const> replicas);

// The leader, if it is late and keeps its role.
const Replica* AbsentLeader(std::span<const Replica* const> replicas, absl::Time now);

// `replicas` are all that have their names.
class Lateness {
 public:
  // The members to leave out now. That happens once in a step, or one slow sample would have each
  // left out in turn; and never so that fewer than `min_replicas` or no holder would be left.
  std::vector<Replica*> FindLate(std::span<Replica* const> replicas, int min_replicas,
                                 const Settings& settings);

  // The late replicas that are to end now. Each time doubles the allowance of that name, or a long
  // compilation would never get to its end.
  std::vector<Replica*> FindOverdue(std::span<Replica* const> replicas, const Settings& settings,
                                    absl::Time now);

 private:
  std::optional<int64_t> last_step_;
  std::map<ReplicaName, int> restarts_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_LATENESS_H_
