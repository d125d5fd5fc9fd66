// Managers on threads of one process, with real groups and healing, and an in-process lighthouse.

#include <array>
#include <cmath>
#include <future>
#include <latch>
#include <span>
#include <thread>

#include "stayline/stayline.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Manager, StartsAllFromTheFirstReplicasStateUnlessToldNotTo) {
  for (int repeat = 0; repeat < 10; ++repeat) {
    Job synced(3);
    synced.Run(Pass);
    EXPECT_THAT(std::span(synced.state).first(3), Each(100));
  }
  Job apart(2, {.init_sync = false});
  apart.Run([](Manager& manager, int) { EXPECT_FALSE(Must(manager.StartStep()).healed); });
  EXPECT_NE(apart.state[0], apart.state[1]);
}

TEST(Manager, StartsFromTheReplicaThatLoadedACheckpoint) {
  Job job(1);
  job.Add({.initial_step = Step(40)});
  job.Run([](Manager& manager, int i) {
    const StepInfo step = Must(manager.StartStep());
    EXPECT_EQ(step.number, 40);
    EXPECT_EQ(step.healed, i == 0);
    EXPECT_EQ(step.is_leader, i == 1);
    EXPECT_TRUE(Must(manager.Commit()).committed);
  });
  EXPECT_EQ(job.state[0], 101);
}

TEST(Manager, AveragesOverSamplesOrContributorsAndIgnoresAnEmptyShare) {
  Job(3).Run([](Manager& manager, int i) {
    ASSERT_OK(manager.StartStep());
    manager.ReportSamples(std::array{1, 3, 0}[i]);
    std::array<double, 3> values = {};
    values.fill(std::array{2.0, 10.0, std::nan("")}[i]);
    manager.AllReduce(Buffer::Of(values).Slice(0, 1));
    manager.AllReduce(Buffer::Of(values).Slice(1, 1), Average::kOverContributors);
    manager.AllReduce(Buffer::Of(values).Slice(2, 1), Average::kNone);
    const StepOutcome outcome = Must(manager.Commit());
    EXPECT_THAT(values, ElementsAre(3, 6, 12));
    EXPECT_EQ(outcome.samples, 4);
    EXPECT_THAT(outcome.contributors,
                ElementsAre(Contribution{Rank(0), 1}, Contribution{Rank(1), 3}));
  });
}

TEST(Manager, StepsSendNothingToTheLighthouse) {
  Job job(2);
  job.Run(Pass);
  const int64_t before = job.lighthouse().messages();
  for (int i = 0; i < 20; ++i) job.Run(Pass);
  EXPECT_EQ(job.lighthouse().messages(), before);
}

TEST(Manager, AVetoReleasesPeersThatWaitInAnOperation) {
  Job(3).Run([](Manager& manager, int i) {
    Pass(manager);
    ASSERT_OK(manager.StartStep());
    float value = 1;
    if (i == 1) {
      manager.ReportError(absl::InternalError("bad batch"));
      EXPECT_THAT(manager.step_status(), Fails(kAborted, "bad batch"));
    } else {
      EXPECT_THAT(manager.AllReduce(Buffer::Of(&value, 1)).Wait(), Fails(kPeerLost, "lost rank"));
    }
    const StepOutcome outcome = Must(manager.Commit());
    EXPECT_FALSE(outcome.committed);
    EXPECT_THAT(outcome.reason, Fails(kAborted, i == 1 ? "vetoed: bad batch" : "vetoed by 1"));
    EXPECT_EQ(Must(manager.StartStep()).number, 1);
    EXPECT_TRUE(Must(manager.Commit()).committed);
  });
}

TEST(Manager, ASwallowedErrorIsNoYes) {
  Job job(1);
  const auto swallowing = ErrorSwallowingProcessGroup::Create(Must(ProcessGroupWrapper::Create()));
  job.Add({}, swallowing);
  job.Run(Pass);
  job.Run([&](Manager& manager, int i) {
    ASSERT_OK(manager.StartStep());
    if (i == 1) swallowing->Abort("the network broke");
    float value = 1;
    EXPECT_EQ(manager.AllReduce(Buffer::Of(&value, 1)).Wait().ok(), i == 1);
    EXPECT_FALSE(Must(manager.Commit()).committed);
  });
  job.Run(Pass);
}

TEST(Manager, AJoinerHealsSitsOutOneStepAndAddsTheIdentity) {
  Job job(2);
  job.Run(Pass);
  job.Add();
  job.Run([&](Manager& manager, int i) {
    if (i == 0) job.lighthouse().AwaitWaiting("2");
    if (i < 2) Pass(manager);
    const StepInfo step = Must(manager.StartStep());
    EXPECT_EQ(step.number, 2);
    EXPECT_TRUE(step.membership_changed);
    EXPECT_EQ(step.contributes, i < 2);
    const auto group = ManagedProcessGroup::Create(manager);
    EXPECT_EQ(group->size(), 3);
    for (const auto& [op, expected] :
         {std::pair(ReduceOp::kSum, -10), std::pair(ReduceOp::kAvg, -5),
          std::pair(ReduceOp::kProduct, 24), std::pair(ReduceOp::kMin, -6),
          std::pair(ReduceOp::kMax, -4)}) {
      int value = std::array{-4, -6, 1000}[i];
      ASSERT_OK(group->AllReduce(Buffer::Of(&value, 1), op));
      EXPECT_EQ(value, expected) << Name(op);
    }
    EXPECT_EQ(Must(manager.Commit()).samples, 2);
    const StepInfo next = Must(manager.StartStep());
    EXPECT_TRUE(next.contributes);
    EXPECT_FALSE(next.membership_changed);
    EXPECT_OK(manager.Finish());
  });
  EXPECT_EQ(job.state[2], job.state[0]);
}

TEST(Manager, ValidationSurvivesADeathAndAJoinerThatWantsToTrain) {
  Job job(3);
  job.Run(Pass);
  job.Kill(2);
  Manager& joiner = job.Add();
  // All run one program: train to step 1, validate, finish.
  const auto program = [](Manager& manager, int /*index*/) {
    int64_t total = 0;
    do {
      total = SplitEvenly(1001, Must(manager.StartReadOnlyStep())).size();
      manager.AllReduce(Buffer::Of(&total, 1), Average::kNone);
    } while (!Must(manager.Commit()).committed);
    EXPECT_EQ(total, 1001);
    EXPECT_OK(manager.Finish());
    EXPECT_EQ(manager.step().number, 1);
  };
  auto late = std::async(std::launch::async, [&] {
    EXPECT_EQ(Must(joiner.StartStep()).number, 1);
    program(joiner, 3);
  });
  job.lighthouse().AwaitWaiting("3");
  job.Run(program, 2);
  late.get();
  EXPECT_EQ(job.state[3], job.state[0]);
}

TEST(Manager, AReplicaThatFinishesEarlyLeavesTheJobToTheOthers) {
  Job job(2);
  job.Run(Pass);
  job.Run([](Manager& manager, int i) {
    if (i == 0) {
      EXPECT_THAT(manager.Finish(), Fails(kLeft, "train on"));
      return;
    }
    ASSERT_OK(manager.StartStep());
    manager.Submit(Operation::Barrier());
    EXPECT_FALSE(Must(manager.Commit()).committed);
    Pass(manager);
    EXPECT_EQ(manager.step().members.size(), 1);
  });
}

TEST(Manager, LeaveCostsOneMoreStepAndNoRetry) {
  Job job(2);
  job.Run(Pass);
  job[1].Leave();
  job.Run(Pass);
  EXPECT_EQ(job[1].StartStep().status().code(), kLeft);
  Pass(job[0]);
  EXPECT_EQ(job[0].step().number, 2);
}

TEST(Manager, AWaitForAQuorumEndsAtItsTimeoutOrAtALeave) {
  Job job(1, {.min_replicas = 2, .timeout = absl::Milliseconds(10)});
  Eventually("the lighthouse's reason", [&] {
    const absl::Status status = job[0].StartStep().status();
    EXPECT_EQ(status.code(), kDeadline);
    return testing::Value(status, Fails(kDeadline, "only 0 is ready, and min_replicas is 2"));
  });
  Manager& patient = job.Add({.min_replicas = 2});
  auto waiting = std::async(std::launch::async, [&] { return patient.StartStep().status(); });
  job.lighthouse().AwaitWaiting("1");
  patient.Leave();
  EXPECT_EQ(waiting.get().code(), kLeft);
}

TEST(Manager, CallsOutOfTurnAreErrorsAndHarmNothing) {
  Job job(1);
  Manager& manager = job[0];
  float value = 0;
  EXPECT_THAT(manager.AllReduce(Buffer::Of(&value, 1)).Wait(),
              Fails(kBadArgument, "needs an open step"));
  EXPECT_THAT(manager.Commit().status(), Fails(kBadArgument, "needs an open step"));

  ASSERT_OK(manager.StartStep());
  EXPECT_THAT(manager.RegisterBuffer("late", {}), Fails(kBadArgument, "before the first step"));
  manager.AllReduce(Buffer::Of(&value, 1));
  EXPECT_THAT(manager.StartStep().status(), Fails(kBadArgument, "Commit it first"));
  manager.ReportSamples(5);
  EXPECT_THAT(manager.Commit().status(), Fails(kBadArgument, "before the step's first reduction"));

  ASSERT_OK(manager.StartStep());
  manager.AllReduce({.count = 3});
  EXPECT_THAT(manager.Commit().status(), Fails(kBadArgument, "null pointer"));
  Pass(manager);
  EXPECT_EQ(manager.step().number, 0);
  EXPECT_OK(manager.Finish());
  EXPECT_OK(manager.Finish());
  EXPECT_EQ(manager.StartStep().status().code(), kJobFinished);
}

TEST(Manager, AnOperationThatACallbackSubmitsBelongsToTheStep) {
  std::latch committing(1);
  std::thread::id program;
  std::thread::id callback;
  Job(2).Run([&](Manager& manager, int i) {
    ASSERT_OK(manager.StartStep());
    int value = i + 1;
    if (i == 0) {
      program = std::this_thread::get_id();
      manager.Submit(Operation::Barrier()).OnDone([&](const absl::Status&) {
        callback = std::this_thread::get_id();
        manager.AllReduce(Buffer::Of(&value, 1), Average::kNone);
      });
      committing.count_down();
    } else {
      committing.wait();  // So the barrier is pending when the other's program goes on to Commit.
      manager.Submit(Operation::Barrier());
      manager.AllReduce(Buffer::Of(&value, 1), Average::kNone);
    }
    EXPECT_TRUE(Must(manager.Commit()).committed);
    EXPECT_EQ(value, 3);
  });
  EXPECT_NE(callback, std::thread::id());
  EXPECT_NE(callback, program);
}

TEST(Manager, AHookThatThrowsInTheLastAuditLeavesTheJobUnfinished) {
  Job(2).Run([](Manager& manager, int i) {
    int throws_left = 0;
    const auto save = [&] { return throws_left-- > 0 ? throw std::bad_alloc() : State{}; };
    const auto load = [](const std::string&) { return absl::OkStatus(); };
    ASSERT_OK(manager.RegisterState("fragile", {.save = save, .load = load}));
    Pass(manager);
    if (i == 1) {
      throws_left = 2;
      EXPECT_THROW(manager.Finish().IgnoreError(), std::bad_alloc);
      EXPECT_EQ(std::exchange(throws_left, 0), 1);
    }
    EXPECT_OK(manager.Finish());
  });
}

TEST(Manager, HealsAgainAfterAHookHasThrown) {
  Job job(1, {.initial_step = Step(5)});
  job.Add();
  int loads = 0;
  job.Run([&](Manager& manager, int i) {
    const auto load = [&](const std::string&) {
      if (++loads == 1) throw std::bad_alloc();
      return absl::OkStatus();
    };
    ASSERT_OK(manager.RegisterState("fragile", {.save = [] { return State{}; }, .load = load}));
    if (i == 1) {
      EXPECT_THROW(manager.StartStep().IgnoreError(), std::bad_alloc);
    }
    while (Must(manager.StartStep()).number == 5) ASSERT_OK(manager.Commit());
  });
  EXPECT_EQ(loads, 2);
}

TEST(Manager, ReplicasThatLoadedOneCheckpointReportNoRollback) {
  EventFile events;
  Job(2, {.initial_step = Step(5), .events_path = events.path()}).Run(Pass);
  EXPECT_EQ(events.All(Event::Kind::kHeal).size(), 1);
  EXPECT_EQ(events.All(Event::Kind::kRollback).size(), 0);
}

TEST(Manager, AnIdleMemberSleepsUntilTheMembershipChanges) {
  Job job(2);
  job.Run(Pass);
  EXPECT_EQ(job[0].AwaitChange(absl::Milliseconds(1)).code(), kDeadline);
  job.Kill(1);
  EXPECT_OK(job[0].AwaitChange(kPatience));
  EXPECT_EQ(Must(job[0].StartStep()).members.size(), 1);
  EXPECT_THAT(job[0].AwaitChange(), Fails(kBadArgument, "between steps"));
}

TEST(Manager, ADummyGroupServesOneReplicaOnly) {
  LocalLighthouse lighthouse(1);
  const auto first = lighthouse.Join("a", {}, ProcessGroupDummy::Create());
  Pass(*first);
  const auto second = lighthouse.Join("b", {}, ProcessGroupDummy::Create());
  // Whichever finds out first ends the quorum, perhaps before the other has; so that one is let go.
  std::array<absl::Status, 2> endings;
  InParallel(2, [&](int i) {
    Manager& manager = i == 0 ? *first : *second;
    while ((endings[i] = manager.StartStep().status()).ok()) EXPECT_OK(manager.Commit());
    first->Leave();
    second->Leave();
  });
  EXPECT_THAT(endings, testing::Contains(Fails(kUnsupported, "single replica only")));
}

TEST(Manager, ReportsTheLossOfAllState) {
  EventFile events;
  Job job(1, {.events_path = events.path()});
  for (int i = 0; i < 4; ++i) Pass(job[0]);
  job.Kill(0);
  Pass(job.Add({.events_path = events.path()}));
  const std::vector<Event> rollbacks = events.All(Event::Kind::kRollback);
  ASSERT_EQ(rollbacks.size(), 1);
  EXPECT_THAT(rollbacks[0].reason, testing::HasSubstr("goes back from step 4 to step 0"));
  EXPECT_EQ(events.All(Event::Kind::kCommit).size(), 5);
}

}  // namespace
}  // namespace stayline::test
