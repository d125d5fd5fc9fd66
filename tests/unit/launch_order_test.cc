// The rules by which NCCL's kernels are launched, with no GPU.

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <vector>

#include "gmock/gmock.h"

#include "backends/nccl/predictor.h"
#include "backends/nccl/sequencer.h"

namespace stayline::nccl {
namespace {

// Collectives, and messages between random ranks. Each rank hears of comparisons, bids, settles and
// launches in a random order.
class Simulation {
 public:
  static constexpr int kRanks = 4;
  static constexpr int kCollectives = 4;
  static constexpr int kOperations = 14;  // The rest are messages.

  explicit Simulation(unsigned seed) : random_(seed) {
    for (int rank = 0; rank < kRanks; ++rank) ranks_.emplace_back(rank);
    for (int operation = kCollectives; operation < kOperations; ++operation) {
      const int sender = Pick(kRanks);
      bids_[operation] = {{sender, {}}, {(sender + 1 + Pick(kRanks - 1)) % kRanks, {}}};
    }
    for (int step = 0; step < 3000; ++step) Act(Pick(kRanks));
  }

  // Whether all operations end if each blocks its ranks until it is first on all of them.
  bool Completes() {
    int done = 0;
    for (int step = 0; step < kOperations * kOperations; ++step) {
      const int operation = step % kOperations;
      const auto has_it_first = [&](const Member& member) {
        return !member.launched.empty() && member.launched.front() == operation;
      };
      if (std::ranges::count_if(ranks_, has_it_first) < (operation < kCollectives ? kRanks : 2))
        continue;
      for (Member& member : ranks_) {
        if (has_it_first(member)) member.launched.pop_front();
      }
      ++done;
    }
    return done == kOperations;
  }

 private:
  struct Member {
    explicit Member(int rank) : sequencer(Rank(rank)) {}

    Sequencer sequencer;
    int compared = 0;
    int collectives = 0;
    std::map<Place, int> settled;
    std::deque<Place> final;
    std::deque<int> launched;
  };

  int Pick(int count) { return static_cast<int>(random_() % count); }

  void Act(int rank) {
    Member& member = ranks_[rank];
    Sequencer& sequencer = member.sequencer;
    const int choice = Pick(kOperations);
    if (choice == 0 && member.compared < kCollectives) sequencer.OnCompared(++member.compared);
    if (choice == 1 && member.collectives < member.compared && sequencer.MayLaunchCollective()) {
      member.launched.push_back(member.collectives++);
      sequencer.OnLaunchedCollective();
    }
    if (choice == 2 && !member.final.empty() && sequencer.MayLaunch(member.final.front())) {
      member.launched.push_back(member.settled.at(member.final.front()));
      sequencer.OnLaunched(member.final.front());
      member.final.pop_front();
    }
    if (choice >= kCollectives && bids_[choice].contains(rank)) BidOrSettle(rank, choice);
  }

  void BidOrSettle(int rank, int message) {
    Member& member = ranks_[rank];
    std::map<int, Place>& bids = bids_[message];
    const auto [low, high] = std::minmax(bids.begin()->second, bids.rbegin()->second);
    if (bids[rank] == Place()) {
      bids[rank] = member.sequencer.Bid();
    } else if (low != Place() && member.settled.emplace(high, message).second) {
      for (const Place place : member.sequencer.Settle(bids[rank], high))
        member.final.push_back(place);
    }
  }

  std::mt19937 random_;
  std::deque<Member> ranks_;
  std::map<int, std::map<int, Place>> bids_;  // By message and rank.
};

TEST(Sequencer, FindsAnOrderThatCannotDeadlock) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    ASSERT_TRUE(Simulation(seed).Completes()) << "seed " << seed;
  }
}

int CountPredicted(Predictor& predictor, const std::vector<uint64_t>& collectives) {
  int count = 0;
  for (const uint64_t collective : collectives) {
    count += predictor.Observe(collective) ? 1 : 0;
    if (collective != 0) predictor.Allow(collective);
  }
  return count;
}

TEST(Predictor, LearnsAnyLoopInThreeRounds) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<uint64_t> loop(1 + (random() % 40));
    std::ranges::generate(loop, [&] { return 1 + (random() % 3); });
    Predictor predictor;
    CountPredicted(predictor, {3, 1, 7, 2, 2});
    for (int round = 0; round < 3; ++round) CountPredicted(predictor, loop);
    ASSERT_EQ(CountPredicted(predictor, loop), loop.size()) << testing::PrintToString(loop);
  }
}

TEST(Predictor, KeepsALongLoopWhenItForgetsAndPassesOnlyWhatIsAllowed) {
  std::vector<uint64_t> loop(Predictor::kMemory, 1);
  loop.back() = 0;
  Predictor predictor;
  for (int round = 0; round < 3; ++round) CountPredicted(predictor, loop);
  for (int round = 0; round < 5; ++round)
    EXPECT_EQ(CountPredicted(predictor, loop), loop.size() - 1);
  EXPECT_FALSE(predictor.Observe(2));
}

}  // namespace
}  // namespace stayline::nccl
