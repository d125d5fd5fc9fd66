// The shapes in which large groups talk, for more ranks and hosts than a test could run.

#include "backends/host/topology.h"

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "backends/host/butterfly_plan.h"
#include "tests/support/matchers.h"

namespace stayline::host {
namespace {

std::vector<uint64_t> RandomIds(int size) {
  std::vector<uint64_t> ids(size);
  std::ranges::generate(ids, std::mt19937_64(size));
  return ids;
}

Topology TopologyOf(int rank, const std::vector<uint64_t>& ids) {
  const int size = static_cast<int>(ids.size());
  return Topology::Of(Roster("test", Rank(rank), size, {}), ids, std::vector<int>(size));
}

TEST(Topology, IsOneShallowTreeOnAllRanks) {
  for (const int size : {9, 10, 73, 128, 1000}) {
    const std::vector<uint64_t> ids = RandomIds(size);
    std::vector<int> depths(size);
    std::vector<std::optional<Rank>> parents(size);
    for (int rank = 0; rank < size; ++rank) {
      const Topology topology = TopologyOf(rank, ids);
      ASSERT_EQ(topology.parent, parents[rank]);
      ASSERT_EQ(topology.parent.has_value(), rank > 0);
      ASSERT_LE(topology.children.size(), kFanOut);
      for (const RankRun& child : topology.children) {
        parents[child.head] = Rank(rank);
        depths[child.head] = depths[rank] + 1;
      }
    }
    EXPECT_LE(std::ranges::max(depths), std::log2(size) * 0.75);
  }
}

TEST(Topology, KeepsNearlyAllEdgesWhenARankIsLost) {
  const auto edges = [](const std::vector<uint64_t>& ids) {
    std::set<std::pair<uint64_t, uint64_t>> all;
    for (int rank = 1; rank < std::ssize(ids); ++rank) {
      all.emplace(ids[rank], ids[TopologyOf(rank, ids).parent.value()]);
    }
    return all;
  };
  const std::vector<uint64_t> ids = RandomIds(128);
  const auto before = edges(ids);
  int made = 0;
  for (int lost = 0; lost < 128; lost += 4) {
    std::vector<uint64_t> left = ids;
    left.erase(left.begin() + lost);
    for (const auto& edge : edges(left)) made += before.contains(edge) ? 0 : 1;
  }
  EXPECT_LT(made, 32 * 5);
}

struct Traffic {
  size_t most_peers = 0;
  int most_units_from_a_host = 0;
};

using Sums = std::vector<std::vector<uint64_t>>;  // By rank and unit.
using Transfers = std::multiset<std::tuple<Rank, Rank, int, int>>;

// Runs the stages of one level on `sums`, and returns what was sent.
Transfers RunLevel(const std::vector<ButterflyPlan>& plans, int level, Sums& sums) {
  Transfers sent;
  Transfers received;
  const Sums before = sums;
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    const auto stage = std::ranges::find(plans[rank].stages, level, &ButterflyPlan::Stage::level);
    if (stage == plans[rank].stages.end()) continue;
    std::ranges::fill(sums[rank], 0);
    for (const auto& one : stage->before) sent.emplace(rank, one.new_owner, one.begin, one.end);
    for (const auto& one : stage->after) {
      for (const Rank from : one.old_owners) {
        received.emplace(from, rank, one.begin, one.end);
        for (int unit = one.begin; unit < one.end; ++unit) sums[rank][unit] += before[from][unit];
      }
    }
  }
  EXPECT_TRUE(sent == received);
  return sent;
}

// Follows the way in, and checks that every unit ends with each rank's part in it once.
Traffic Follow(const std::vector<int>& hosts) {
  const int size = static_cast<int>(hosts.size());
  const std::vector<uint64_t> inputs = RandomIds(size);
  std::vector<ButterflyPlan> plans;
  Sums sums;
  for (int rank = 0; rank < size; ++rank) {
    plans.push_back(ButterflyPlan::Of(Rank(rank), hosts));
    sums.emplace_back(size, inputs[rank]);
  }

  std::vector<std::set<Rank>> peers(size);
  std::map<int, int> leaving;
  for (int level = 1; level <= plans[0].levels(); ++level) {
    for (const auto& [from, to, begin, end] : RunLevel(plans, level, sums)) {
      if (from != to) peers[from].insert(to), peers[to].insert(from);
      if (hosts[from] != hosts[to]) leaving[hosts[from]] += end - begin;
    }
  }
  for (int unit = 0; unit < size; ++unit) {
    EXPECT_EQ(sums[plans[0].owners[unit]][unit], std::reduce(inputs.begin(), inputs.end()));
  }
  Traffic traffic;
  for (const auto& some : peers) traffic.most_peers = std::max(traffic.most_peers, some.size());
  for (const auto& [host, units] : leaving) {
    traffic.most_units_from_a_host = std::max(traffic.most_units_from_a_host, units);
  }
  return traffic;
}

TEST(ButterflyPlan, SendsTheLeastBetweenEqualHostsInAnyOrderOfRanks) {
  for (const auto& [count, each] : {std::pair(4, 4), {2, 3}, {16, 8}, {12, 1}, {3, 12}}) {
    std::vector<int> hosts(count * each);
    for (size_t rank = 0; rank < hosts.size(); ++rank) hosts[rank] = static_cast<int>(rank) % count;
    EXPECT_EQ(Follow(hosts).most_units_from_a_host, (count - 1) * each);
  }
}

TEST(ButterflyPlan, NeedsFewPeersOfAnyNumber) {
  EXPECT_EQ(Follow(std::vector<int>(128)).most_peers, 3 + 3 + 7);
  for (const int size : {9, 47, 67, 127}) EXPECT_LE(Follow(std::vector<int>(size)).most_peers, 40);
}

TEST(ButterflyPlan, IsRightForHostsOfAnySizes) {
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    std::vector<int> hosts = {0};
    while (std::ssize(hosts) < 3 + (3 * round)) {
      hosts.push_back(static_cast<int>(random() % (std::ranges::max(hosts) + 2)));
    }
    Follow(hosts);
  }
}

}  // namespace
}  // namespace stayline::host
