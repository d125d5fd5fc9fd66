// Which ranks talk to each other in every operation, and which share a host.
//
// In a group of up to kFanOut ranks all do. A larger one forms a tree, in which each subtree is a
// run of ranks that begins with its head. The heads of a rank's children are the rank after it, and
// the others of its run with the least ids. Ids are random, so the depth is logarithmic; and they
// stay with their processes, so the loss of a rank leaves nearly all other edges as they were.

#ifndef STAYLINE_BACKENDS_HOST_TOPOLOGY_H_
#define STAYLINE_BACKENDS_HOST_TOPOLOGY_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "group/roster.h"

namespace stayline::host {

// The most children of a rank in the tree, and the most parties in a stage of a butterfly.
inline constexpr int kFanOut = 8;

struct RankRun {
  Rank head;
  int size = 1;
};

struct Topology {
  // `ids` and `hosts` have a number for each rank.
  static Topology Of(const Roster& roster, std::span<const uint64_t> ids, std::vector<int> hosts);

  bool flat = true;
  // If flat, all peers. Otherwise the children in order, and then the parent.
  std::vector<Rank> neighbors;
  std::vector<RankRun> children;
  std::optional<Rank> parent;
  RankRun subtree;

  // By rank. They are numbered from 0, in the order in which they first appear.
  std::vector<int> hosts;
  int host_count = 1;
  bool two_tiers = false;  // At least two hosts have several ranks.
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_TOPOLOGY_H_
