// Who moves what to whom in the collectives of butterfly.cc.
//
// The data is cut into as many units as there are ranks. A team of ranks *has* it when each member
// owns a run of the units, and together they own all. A rank alone is a team. A stage merges up to
// kFanOut teams into one: each unit goes from its owner in each of those to its owner in the new
// one. The ranks of a host are merged first and the hosts after that, until each rank owns one
// unit.
//
// A new owner's run lies within its old one, or near it where teams differ in size. So a rank deals
// with one or two members of each other team, whatever the numbers of ranks and hosts.

#ifndef STAYLINE_BACKENDS_HOST_BUTTERFLY_PLAN_H_
#define STAYLINE_BACKENDS_HOST_BUTTERFLY_PLAN_H_

#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "backends/host/topology.h"

namespace stayline::host {

// One rank's part.
struct ButterflyPlan {
  // Units that have the same owners.
  struct Segment {
    int begin = 0;
    int end = 0;
    absl::InlinedVector<Rank, kFanOut> old_owners;  // By team.
    Rank new_owner;
  };

  struct Stage {
    int level = 1;  // 1 if its teams are single ranks, and else above all that made them.
    std::vector<std::vector<Rank>> teams;
    int own_team = 0;
    // What this rank owns before the stage and after it, in order. Each is one run of units.
    std::vector<Segment> before;
    std::vector<Segment> after;
  };

  // `hosts` is as in Topology.
  static ButterflyPlan Of(Rank rank, std::span<const int> hosts);

  int levels() const { return stages.back().level; }

  std::vector<Stage> stages;  // Those that it takes part in. All ranks are in the last.
  std::vector<Rank> owners;   // Of each unit, in the end.
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_BUTTERFLY_PLAN_H_
