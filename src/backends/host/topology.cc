#include "backends/host/topology.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace stayline::host {
namespace {

std::vector<RankRun> ChildrenOf(const RankRun& subtree, std::span<const uint64_t> ids) {
  std::vector<int> heads(subtree.size - 1);
  std::iota(heads.begin(), heads.end(), subtree.head + 1);
  if (std::ssize(heads) > kFanOut) {
    std::ranges::nth_element(heads.begin() + 1, heads.begin() + kFanOut, heads.end(), {},
                             [ids](int rank) { return std::pair(ids[rank], rank); });
    heads.resize(kFanOut);
    std::ranges::sort(heads);
  }
  heads.push_back(subtree.head + subtree.size);
  std::vector<RankRun> children;
  for (size_t i = 0; i + 1 < heads.size(); ++i) {
    children.push_back({Rank(heads[i]), heads[i + 1] - heads[i]});
  }
  return children;
}

}  // namespace

Topology Topology::Of(const Roster& roster, std::span<const uint64_t> ids, std::vector<int> hosts) {
  const int host_count = std::ranges::max(hosts) + 1;
  Topology topology = {.flat = roster.size() <= kFanOut,
                       .subtree = {roster.rank()},
                       .hosts = std::move(hosts),
                       .host_count = host_count};
  std::vector<int> ranks_on(host_count);
  for (const int host : topology.hosts) ++ranks_on[host];
  topology.two_tiers = std::ranges::count_if(ranks_on, [](int ranks) { return ranks > 1; }) > 1;
  if (topology.flat) {
    topology.neighbors = roster.peers();
    return topology;
  }
  topology.subtree = {Rank(0), roster.size()};
  topology.children = ChildrenOf(topology.subtree, ids);
  while (topology.subtree.head != roster.rank()) {
    topology.parent = topology.subtree.head;
    topology.subtree = *std::ranges::find_if(topology.children, [&](const RankRun& child) {
      return roster.rank() < child.head + child.size;
    });
    topology.children = ChildrenOf(topology.subtree, ids);
  }
  for (const RankRun& child : topology.children) topology.neighbors.push_back(child.head);
  if (topology.parent.has_value()) topology.neighbors.push_back(*topology.parent);
  return topology;
}

}  // namespace stayline::host
