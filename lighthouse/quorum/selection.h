// Decides which replicas train, when not all of them can or may.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_SELECTION_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_SELECTION_H_

#include <string>
#include <utility>
#include <vector>

#include "lighthouse/quorum/fault_tracker.h"
#include "lighthouse/quorum/replica.h"

namespace stayline::lighthouse {

struct Policy {
  int min_replicas = 1;
  int max_replicas = 0;  // 0 for any number.
  std::vector<Fault> faults;
};

struct Selection {
  std::vector<const Replica*> chosen;                           // In the order of their names.
  std::vector<std::pair<const Replica*, std::string>> standby;  // The rest, and why.
};

// Replicas are left out for a fault, for max_replicas or for shrink_only; but never so many that
// fewer than min_replicas remain, and never so that the job goes back by more than one step.
Selection Choose(std::vector<const Replica*> candidates, const Policy& policy);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_SELECTION_H_
