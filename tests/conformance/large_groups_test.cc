// Groups that talk along a tree, or reduce in stages: those of many ranks, or of two tiers of
// hosts.

#include <filesystem>
#include <latch>
#include <random>
#include <set>

#include "net/interface.h"
#include "tests/conformance/scenario.h"
#include "tests/conformance/team.h"
#include "tests/support/census.h"

namespace stayline::test {
namespace {

using enum OpKind;

struct Shape {
  const char* name;
  int size;
  int every_remote;  // Each so many ranks, one has a host of its own. 0 for none.
  Base base = Base::kWrapper;
  bool token = false;
  int every_other = 0;  // Each so many ranks, one is on a second host, which IPv6 stands for.
};

Groups Open(const Shape& shape) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (shape.token) setenv("STAYLINE_TOKEN", "a token for the test", 1);
  Groups groups(0, Wiring::kSharedMemory);
  for (int rank = 0; rank < shape.size; ++rank) {
    const bool remote = shape.every_remote > 0 && rank % shape.every_remote == 0;
    const bool other = shape.every_other > 0 && rank % shape.every_other == 0 &&
                       net::ChooseAddress({.interface = "::1"}).ok();
    groups.ranks.push_back(MakeGroup(
        shape.base,
        {.network = {remote ? Transport::kTcp : Transport::kAuto, other ? "::1" : "127.0.0.1"}},
        {.spare = false}));
  }
  unsetenv("STAYLINE_TOKEN");  // NOLINT(concurrency-mt-unsafe)
  groups.Configure();
  return groups;
}

void ExpectRight(const Groups& groups, const Setting& setting) {
  const Scenario scenario(setting);
  groups.Run([&](ProcessGroup& group, int rank) {
    Scenario::Attempt attempt = scenario.Prepare(rank);
    std::vector<Work> works;
    for (const Operation& operation : attempt.operations) works.push_back(group.Submit(operation));
    for (const Work& work : works) ASSERT_OK(work.Wait());
    EXPECT_TRUE(attempt.IsRight())
        << Name(setting.kind) << " " << Name(setting.op) << " of " << setting.count << " "
        << Name(setting.type.dtype) << (setting.in_place ? " in place" : "") << " on " << rank;
  });
}

class LargeGroups : public testing::TestWithParam<Shape> {
 protected:
  const int size_ = GetParam().size;
  Groups groups_ = Open(GetParam());
};

INSTANTIATE_TEST_SUITE_P(
    , LargeGroups,
    testing::Values(Shape{"OneHost", 18, 0}, Shape{"PrimeOverTcp", 11, 1},
                    Shape{.name = "FewInTwoTiers", .size = 7, .every_remote = 0, .every_other = 3},
                    Shape{"UnevenHostsEncrypted", 23, 2, Base::kWrapper, true},
                    Shape{"BabiesEncrypted", 10, 4, Base::kBaby, true}),
    [](const auto& one) { return one.param.name; });

// Little data is reduced in rank order. Much is not, so its numbers are those that add up exactly.
TEST_P(LargeGroups, RunEveryOperation) {
  for (const Case& one : kCases) {
    const bool whole = one.kind == kAllReduce || one.kind == kReduce || one.kind == kBroadcast;
    const size_t large = (whole ? 1'000'003 : 250'000) / (whole ? 1 : size_);
    for (const bool in_place : {false, true}) {
      for (const size_t count : {size_t{0}, size_t{5}, large / (in_place ? 1 : 7)}) {
        ExpectRight(groups_, {one.kind, one.layout, size_, count, TypeFor(one.kind), ReduceOp::kSum,
                              in_place, count > 5});
      }
    }
  }
}

TEST_P(LargeGroups, KeepTheMeaningOfEachOperatorAndRoundHalvesOnce) {
  using enum ReduceOp;
  const std::vector<std::pair<DType, std::vector<ReduceOp>>> reductions = {
      {DType::kBFloat16, {kSum, kAvg, kPremulSum, kMax}},
      {DType::kFloat16, {kAvg, kMin}},
      {DType::kFloat64, {kAvg}},
      {DType::kInt16, {kAvg, kPremulSum, kProduct, kBitXor}},
      {DType::kBool, {kSum, kProduct}}};
  for (const auto& [dtype, operators] : reductions) {
    for (const ReduceOp op : operators) {
      ExpectRight(groups_,
                  {kAllReduce, Layout::kSingle, size_, 140'001, {.dtype = dtype}, op, true, true});
    }
  }
}

TEST_P(LargeGroups, AverageByWeightAndGiveAllTheSameBits) {
  for (const int contributors : {0, 1, size_ / 2, size_}) {
    std::vector<std::vector<float>> values(size_, std::vector<float>(70'001));
    std::vector<double> sum(values[0].size());
    std::mt19937 random(contributors);
    const auto weight = [&](int rank) { return size_ - rank <= contributors ? 1 + rank : 0; };
    double total = 0;
    for (int rank = 0; rank < size_; total += weight(rank++)) {
      for (size_t i = 0; i < sum.size(); ++i) {
        values[rank][i] = weight(rank) == 0 ? NAN : std::uniform_real_distribution<float>()(random);
        if (weight(rank) > 0) sum[i] += values[rank][i];
      }
    }
    groups_.Run([&](ProcessGroup& group, int rank) {
      Operation average = Operation::AllReduce(Buffer::Of(values[rank]), ReduceOp::kAvg);
      average.weight = weight(rank);
      ASSERT_OK(group.Run(average));
    });
    EXPECT_EQ(std::ranges::count(values, values[0]), size_);
    for (size_t i = 0; i < sum.size(); ++i) {
      ASSERT_NEAR(values[0][i], sum[i] / std::max(total, 1.0), 1e-6);
    }
  }
}

TEST_P(LargeGroups, NameAMismatchOnEveryRank) {
  const std::string odd = "rank " + std::to_string(size_ - 2);
  for (const size_t count : {size_t{3}, size_t{300'000}}) {
    groups_.Run([&](ProcessGroup& group, int rank) {
      std::vector<float> values(rank == size_ - 2 ? count : 4, 1);
      EXPECT_THAT(group.AllReduce(Buffer::Of(values)),
                  Fails(kRanksDisagree, odd + " has " + std::to_string(count)));
      EXPECT_EQ(std::ranges::count(values, 1), values.size());
    });
    groups_.Configure();
  }
  groups_.Run([&](ProcessGroup& group, int rank) {
    std::vector<float> all(2 * size_);
    std::vector<float> own(rank == size_ - 2 ? 3 : 2);
    EXPECT_THAT(group.Gather(Buffer::Of(own), Buffer::Of(all), Rank(1)),
                Fails(kRanksDisagree, odd + " sends 3"));
  });
}

TEST_P(LargeGroups, RecoverFromAnAbortInTheMiddleOfMuchData) {
  for (int round = 0; round < 6; ++round) {
    std::latch under_way(size_);
    const std::jthread saboteur([&] {
      under_way.wait();
      absl::SleepFor(absl::Microseconds(700 * round * round));
      groups_[(round * 4) % size_].Abort("sabotage");
    });
    groups_.Run([&](ProcessGroup& group, int /*rank*/) {
      const std::vector<int> right(500'000, size_);
      absl::Status status;
      for (bool first = true; status.ok(); first = false) {
        std::vector<int> values(right.size(), 1);
        status = group.AllReduce(Buffer::Of(values));
        EXPECT_TRUE(status.ok() ? values == right : !first) << status;
        if (first) under_way.count_down();
      }
      EXPECT_THAT(status.code(), testing::AnyOf(kAborted, kPeerLost)) << status;
    });
    groups_.Configure();
  }
}

// All of this process's.
std::set<std::string> Sockets() {
  std::set<std::string> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    const std::string target = std::filesystem::read_symlink(entry, gone);
    if (target.starts_with("socket:")) sockets.insert(target);
  }
  return sockets;
}

// Whichever ranks are missing, some others are not their neighbours, and some are behind them.
class Tree : public testing::TestWithParam<Wiring> {
 protected:
  static constexpr int kSize = 40;

  Tree() { groups_.Configure(); }

  const size_t inherited_ = Sockets().size();
  Groups groups_{kSize, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, Tree, testing::Values(Wiring::kSharedMemory, Wiring::kTcp),
                         [](const auto& one) { return Name(one.param); });

TEST_P(Tree, ATimeoutNamesTheRankThatNeverArrivedAndNoOther) {
  for (const int late : {0, 1, kSize - 1}) {
    groups_.Run([&](ProcessGroup& group, int rank) {
      if (rank == late) return;
      // One rank gives up, long after all have come, and the others hear why.
      Operation barrier = Operation::Barrier();
      if (rank == kSize / 2) barrier.timeout = absl::Seconds(2);
      EXPECT_THAT(group.Run(barrier),
                  Fails(kDeadline, ": rank " + std::to_string(late) + " never"));
    });
    groups_.Configure();
  }
}

TEST_P(Tree, ALossReleasesEverybodyAlsoPastRanksThatAreBusyElsewhere) {
  std::vector<Work> works;
  for (int rank = 3; rank < kSize - 1; rank += 2) {
    works.push_back(groups_[rank].Submit(Operation::Barrier()));
  }
  groups_.ranks.pop_back();
  for (const Work& work : works) EXPECT_THAT(work.Wait(), Fails(kPeerLost, "lost rank 39"));
  // The others have lost nothing until they need it.
  EXPECT_OK(groups_[0].status());
  int value = 5;
  InParallel(2, [&](int i) {
    int sent = 6;
    EXPECT_OK(i == 0 ? groups_[0].Send(Buffer::Of(&sent, 1), Rank(38))
                     : groups_[38].Recv(Buffer::Of(&value, 1), Rank(0)));
  });
  EXPECT_EQ(value, 6);
  EXPECT_THAT(groups_[0].Barrier(), Fails(kPeerLost, "lost rank 39"));
}

TEST_P(Tree, ConfigureFailsEverywhereForADeadRankHoweverLateTheOthersCome) {
  for (const int dead : {kSize - 1, 0}) {
    const ConfigureOptions options = groups_.FreshOptions();
    groups_.ranks.erase(groups_.ranks.begin() + dead);
    groups_.Run([&](ProcessGroup& group, int rank) {
      absl::SleepFor(absl::Milliseconds(100 * (rank % 3)));
      EXPECT_THAT(group.Configure(options), Fails(kPeerLost, "lost rank " + std::to_string(dead)));
    });
  }
}

TEST_P(Tree, RanksMayCloseAsSoonAsTheirLastOperationHasEnded) {
  InParallel(kSize, [&](int rank) {
    std::vector<int> values(100'000, 1);
    EXPECT_OK(groups_[rank].AllReduce(Buffer::Of(values)));
    groups_.ranks[rank].reset();
    EXPECT_EQ(values.back(), kSize);
  });
}

void Sum(const Groups& groups, size_t count) {
  groups.Run([&](ProcessGroup& group, int /*rank*/) {
    std::vector<int> values(count, 1);
    ASSERT_OK(group.AllReduce(Buffer::Of(values)));
    EXPECT_EQ(values.back(), group.size());
  });
}

TEST_P(Tree, ConnectionsAreMadeWhenFirstNeeded) {
  const size_t listeners = inherited_ + (GetParam() == Wiring::kTcp ? kSize : 2 * kSize);
  const auto expect_ends = [&](size_t ends) {
    Eventually("calls that have lost to end", [&] { return Sockets().size() <= listeners + ends; });
  };
  Sum(groups_, 100);
  expect_ends(2 * (kSize - 1));
  // Two stages, of 5 and 8.
  Sum(groups_, 100'000);
  expect_ends((2 * (kSize - 1)) + (kSize * (4 + 7)));
}

class KeptConnections : public testing::TestWithParam<Wiring> {};

INSTANTIATE_TEST_SUITE_P(, KeptConnections, testing::ValuesIn(kWirings),
                         [](const auto& one) { return Name(one.param); });

TEST_P(KeptConnections, OutlastAFailureInTheMiddleOfAnOperation) {
  Groups groups(4, GetParam());
  groups.Configure();
  const std::set<std::string> before = Sockets();
  std::vector<std::vector<int>> values(3, std::vector<int>(4'000'000));
  std::vector<Work> works;
  // Each sends more than fits on the way, before it has heard from the others.
  for (int rank = 0; rank < 3; ++rank) {
    const Buffer all = Buffer::Of(values[rank]);
    works.push_back(
        groups[rank].Submit(Operation::AllGather(all.Slice(rank * 1'000'000, 1'000'000), all)));
  }
  groups.ranks.pop_back();
  for (const Work& work : works) EXPECT_THAT(work.Wait(), Fails(kPeerLost, "rank 3"));
  values.clear();

  groups.Configure();
  Sum(groups, 1'000'000);
  EXPECT_TRUE(std::ranges::includes(before, Sockets()));
}

}  // namespace
}  // namespace stayline::test
