// Shares that follow speed: the estimate, and the division that comes of it.

#include "protocol/speed.h"

#include <functional>
#include <numeric>
#include <random>

#include "gmock/gmock.h"

#include "sampler/sample_assigner.h"

namespace stayline::test {
namespace {

using testing::Each;
using testing::ElementsAre;

// Three members with a global batch of 90.
class Balance : public testing::Test {
 protected:
  // `time` gives a member's microseconds for so many samples.
  void Train(int steps, const std::function<double(int rank, int64_t samples)>& time) {
    for (int i = 0; i < steps; ++i) {
      std::array<protocol::Ballot, 3> ballots;
      for (int rank = 0; rank < 3; ++rank) {
        step_.rank = Rank(rank);
        shares_[rank] = assigner_.Assign(step_);
        const int64_t samples = std::ssize(shares_[rank].indices);
        ballots[rank] = {.samples = samples,
                         .compute_us = static_cast<uint32_t>(time(rank, samples)),
                         .speed = estimates_[rank].speed()};
      }
      for (int rank = 0; rank < 3; ++rank) estimates_[rank].OnCommit(ballots, Rank(rank));
      step_.speeds = protocol::SpeedsIn(ballots);
      ever_uneven_ |= !step_.speeds.empty();
      step_.number = Step(step_.number + 1);
    }
  }
  std::vector<size_t> Sizes() const {
    return {shares_[0].indices.size(), shares_[1].indices.size(), shares_[2].indices.size()};
  }

  SampleAssigner assigner_{{.size = 900, .global_batch = 90}};
  StepInfo step_ = {.members = {{"a"}, {"b"}, {"c"}}, .contributors = {Rank(0), Rank(1), Rank(2)}};
  std::array<protocol::SpeedEstimate, 3> estimates_;
  std::array<SampleShare, 3> shares_;
  bool ever_uneven_ = false;
};

TEST_F(Balance, AStragglerGetsLessWithinAFewStepsAndAnEvenShareOnceItHasRecovered) {
  Train(6, [](int rank, int64_t samples) {
    return (rank == 1 ? 4e3 : 1e3) * static_cast<double>(samples);
  });
  EXPECT_THAT(Sizes(), ElementsAre(40, 10, 40));
  EXPECT_THAT(shares_[0].batches, ElementsAre(20, 20));
  EXPECT_EQ(estimates_[1].slowdown(), 4);
  std::set<int64_t> all;
  for (const SampleShare& share : shares_) all.insert(share.indices.begin(), share.indices.end());
  EXPECT_EQ(all.size(), 90);

  const auto alike = [](int /*rank*/, int64_t samples) {
    return 1e3 * static_cast<double>(samples);
  };
  Train(4, alike);
  EXPECT_THAT(Sizes()[1], testing::AllOf(testing::Gt(10), testing::Lt(25)));
  Train(20, alike);
  EXPECT_THAT(Sizes(), Each(30));
  EXPECT_THAT(shares_[0].batches, ElementsAre(30));
}

TEST_F(Balance, ASmallSteadyDifferenceIsFollowedToo) {
  Train(30, [](int rank, int64_t samples) {
    return (rank == 2 ? 3e3 : 2e3) * static_cast<double>(samples);
  });
  EXPECT_THAT(Sizes(), ElementsAre(34, 34, 22));
}

TEST_F(Balance, EqualMembersKeepEqualSharesThoughTheirTimesVaryThreefold) {
  std::mt19937 random(1);
  Train(100'000, [&](int, int64_t) { return std::uniform_real_distribution(50e3, 150e3)(random); });
  EXPECT_FALSE(ever_uneven_);
}

TEST_F(Balance, StepsThatAreTooShortToMatterStayEven) {
  Train(100, [](int rank, int64_t /*samples*/) { return rank == 0 ? 8e3 : 1e3; });
  EXPECT_FALSE(ever_uneven_);
}

TEST(Division, EachGetsOneAndTheLastIsDoneAsEarlyAsCanBe) {
  EXPECT_THAT(Apportion(24, std::array{4, 4, 1}), ElementsAre(11, 11, 2));
  EXPECT_THAT(Apportion(5, std::array{1000, 1, 1}), ElementsAre(3, 1, 1));
  EXPECT_THAT(Apportion(2, std::array{1, 5, 4}), ElementsAre(0, 1, 1));
  EXPECT_THAT(Apportion(96, std::array{8, 8, 1}, 16), ElementsAre(40, 40, 16));
  EXPECT_THAT(Apportion(24, std::array{8, 8, 1}, 16), ElementsAre(8, 8, 8));
  std::mt19937 random(1);
  for (int i = 0; i < 1000; ++i) {
    std::vector<int> speeds(1 + (random() % 9));
    for (int& speed : speeds) speed = 1 << (random() % 12);
    const auto count = static_cast<int64_t>(random() % 40);
    const std::vector<int64_t> parts = Apportion(count, speeds);
    ASSERT_EQ(std::reduce(parts.begin(), parts.end()), count);
  }
}

}  // namespace
}  // namespace stayline::test
