// Metrics, weights, the flight recorder and the fault injector.

#include <cmath>
#include <future>

#include "tests/conformance/team.h"

namespace stayline::test {
namespace {

using testing::HasSubstr;

// Metrics does not own a group that it is given this way.
std::shared_ptr<ProcessGroup> Borrow(ProcessGroup& group) {
  return {std::shared_ptr<void>(), &group};
}

TEST(Metrics, CombineOneNumberOnEveryVariant) {
  for (const Variant variant : kPluralVariants) {
    EXPECT_TRUE(Team(variant, 3, Wiring::kMixed).Run([](ProcessGroup& group, int rank) {
      const Metrics metrics(Borrow(group));
      EXPECT_EQ(metrics.rank(), rank);
      EXPECT_EQ(metrics.size(), 3);
      EXPECT_OK(metrics.Barrier());
      EXPECT_EQ(Must(metrics.Sum((int64_t{1} << 60) + rank)), (int64_t{3} << 60) + 3);
      EXPECT_EQ(Must(metrics.Min(rank - 0.5)), -0.5);
      EXPECT_EQ(Must(metrics.Max(rank)), 2);
      EXPECT_EQ(Must(metrics.Product(rank + 2.0)), 24);
      EXPECT_EQ(Must(metrics.Mean(rank * rank)), 5.0 / 3);
      EXPECT_EQ(Must(metrics.WeightedMean(std::array{1.0, std::nan(""), 5.0}[rank],
                                          std::array{3, 0, 1}[rank])),
                2);
      EXPECT_TRUE(std::isnan(Must(metrics.WeightedMean(1, 0))));
    }));
  }
}

TEST(Metrics, WorkWithoutAConfiguredGroup) {
  for (const Metrics& metrics : {Metrics(), Metrics(Must(ProcessGroupWrapper::Create()))}) {
    EXPECT_EQ(metrics.rank(), 0);
    EXPECT_EQ(metrics.size(), 1);
    EXPECT_OK(metrics.Barrier());
    EXPECT_EQ(Must(metrics.Sum(4)), 4);
    EXPECT_EQ(Must(metrics.WeightedMean(0.25, 8)), 0.25);
    EXPECT_THAT(metrics.WeightedMean(1, -1), Fails(kBadArgument, "-1 samples"));
  }
}

TEST(Metrics, DoNotPassOffASwallowedErrorAsANumber) {
  const auto group = ErrorSwallowingProcessGroup::Create(ProcessGroupDummy::Create());
  group->Abort("broken");
  EXPECT_THAT(Metrics(group).Sum(1), Fails(kAborted, "broken"));
}

TEST(Weights, DivideAnAverageAndLetARankAbstain) {
  Team(Variant::kWrapper, 3, Wiring::kMixed).Run([](ProcessGroup& group, int rank) {
    for (const size_t count : {3, 300'000}) {
      const std::vector<float> input(count, std::array{6.0F, std::nanf(""), 14.0F}[rank]);
      std::vector<float> output(count / 3);
      for (const auto& [op, expected] :
           {std::pair(ReduceOp::kAvg, 4), std::pair(ReduceOp::kMin, 6)}) {
        Operation operation = Operation::ReduceScatter(Buffer::Of(input), Buffer::Of(output), op);
        operation.weight = std::array{2, 0, 3}[rank];
        ASSERT_OK(group.Run(operation));
        EXPECT_EQ(std::ranges::count(output, expected), output.size());
      }
    }
  });
}

TEST(FlightRecorder, KeepsTheLastOperationsAndIsLoggedOnAFailure) {
  const Groups groups(2, Wiring::kSharedMemory);
  groups.Configure();
  groups.Run([](ProcessGroup& group, int /*rank*/) {
    std::array<double, 4> values = {};
    for (int i = 0; i < 100; ++i) ASSERT_OK(group.AllReduce(Buffer::Of(values), ReduceOp::kMax));
  });
  Operation lonely = Operation::Broadcast({}, Rank(1));
  lonely.timeout = absl::Milliseconds(1);
  testing::internal::CaptureStderr();
  EXPECT_EQ(groups[0].Run(lonely).code(), kDeadline);
  for (const std::string& text :
       {testing::internal::GetCapturedStderr(), groups[0].FlightRecord()}) {
    EXPECT_THAT(text,
                testing::ContainsRegex("all_reduce #99 float64\\[4\\] MAX: began .* ago, done"));
    EXPECT_THAT(text, testing::ContainsRegex(
                          "broadcast #100 float32\\[0\\] root 1: .* rank 1 never arrived"));
    EXPECT_THAT(text, Not(HasSubstr("#50")));
  }
}

class Injection : public testing::Test {
 protected:
  Injection() {
    groups_.ranks[0] = faulty_;
    groups_.Configure();
  }

  Groups groups_{2, Wiring::kSharedMemory};
  const std::shared_ptr<FaultInjectingProcessGroup> faulty_ =
      FaultInjectingProcessGroup::Create(groups_.ranks[0]);
};

TEST_F(Injection, FailsTheChosenOperationOnceAndOnBothSides) {
  faulty_->Inject({.after = 1, .only = OpKind::kAllReduce});
  groups_.Run([](ProcessGroup& group, int rank) {
    EXPECT_OK(group.AllReduce({}));
    EXPECT_OK(group.Barrier());
    EXPECT_THAT(group.AllReduce({}),
                Fails(kPeerLost, rank == 0 ? "an injected fault" : "lost rank 0"));
    EXPECT_EQ(group.status().code(), kPeerLost);
  });
  EXPECT_THAT(faulty_->FlightRecord(), testing::EndsWith("an injected fault\n"));
  groups_.Configure();
  groups_.Run([](ProcessGroup& group, int /*rank*/) { EXPECT_OK(group.AllReduce({})); });
  EXPECT_EQ(faulty_->fired(), 1);
}

TEST_F(Injection, AStallEndsByItselfAtAnAbortOrAtTheTimeout) {
  faulty_->Inject({.kind = Fault::Kind::kStall, .stall = absl::Milliseconds(5)});
  groups_.Run([](ProcessGroup& group, int /*rank*/) { EXPECT_OK(group.Barrier()); });

  faulty_->Inject({.kind = Fault::Kind::kStall});
  auto stalled = std::async(std::launch::async, [&] { return faulty_->Barrier(); });
  Eventually("the stall", [&] { return faulty_->fired() == 2; });
  Operation brief = Operation::Barrier();
  brief.timeout = absl::Milliseconds(5);
  EXPECT_THAT(groups_[1].Run(brief), Fails(kDeadline, "rank 0 never arrived"));
  faulty_->Abort("enough");
  EXPECT_THAT(stalled.get(), Fails(kAborted, "enough"));

  groups_.Configure();
  faulty_->Inject({.kind = Fault::Kind::kStall});
  EXPECT_THAT(faulty_->Run(brief), Fails(kDeadline, "injected stall"));
}

TEST(InjectionUnderAManager, CostsOneStepForAnOperationAndNoneForAConfigure) {
  LocalLighthouse lighthouse(2);
  const auto faulty = FaultInjectingProcessGroup::Create(Must(ProcessGroupWrapper::Create()));
  faulty->Inject({.kind = Fault::Kind::kFailConfigure});
  faulty->Inject({.after = 2});
  const std::array managers = {lighthouse.Join("a", {}, faulty), lighthouse.Join("b")};
  InParallel(2, [&](int i) {
    std::vector<bool> committed;
    while (Must(managers[i]->StartStep()).number < 4) {
      managers[i]->Submit(Operation::Barrier());
      committed.push_back(Must(managers[i]->Commit()).committed);
    }
    EXPECT_THAT(committed, testing::ElementsAre(true, true, false, true, true));
  });
  EXPECT_EQ(faulty->fired(), 2);
}

}  // namespace
}  // namespace stayline::test
