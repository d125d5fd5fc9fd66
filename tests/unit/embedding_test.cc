// What a program that wraps the library needs, such as the Python package.

#include <latch>
#include <stop_token>

#include "base/log.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

TEST(Cancel, EndsAWaitForAQuorum) {
  std::stop_source cancel;
  Job job(1, {.min_replicas = 2, .cancel = cancel.get_token()});
  InParallel(2, [&](int i) {
    if (i == 0) {
      EXPECT_THAT(job[0].StartStep(), Fails(kAborted, "cancelled"));
      return;
    }
    job.lighthouse().AwaitWaiting("0");
    cancel.request_stop();
  });
}

TEST(Cancel, EndsAVoteAndTheOthersGoOn) {
  std::stop_source cancel;
  std::latch released(1);
  Job job(1);
  Pass(job[0]);
  job.Add({.cancel = cancel.get_token()});
  job.Run([&](Manager& manager, int i) {
    if (i == 1) {
      ASSERT_OK(manager.StartStep());
      manager.Submit(Operation::Barrier());
      EXPECT_THAT(manager.Commit(), Fails(kAborted, "cancelled"));
      released.count_down();
      return;
    }
    ASSERT_OK(manager.AwaitChange());
    Pass(manager);
    ASSERT_OK(manager.StartStep());
    EXPECT_OK(manager.Submit(Operation::Barrier()).Wait());
    cancel.request_stop();
    released.wait();
    // Its ballot may have gone out first, so this step may or may not commit.
    while (!Must(manager.Commit()).committed || manager.step().members.size() > 1) {
      ASSERT_OK(manager.StartStep());
    }
    EXPECT_THAT(manager.step().members, testing::ElementsAre(ReplicaName{"0"}));
  });
}

TEST(InitialStep, MayBeSetUntilTheFirstStep) {
  Job job(2);
  ASSERT_OK(job[1].SetInitialStep(Step(7)));
  job.Run([](Manager& manager, int) {
    EXPECT_EQ(Must(manager.StartStep()).number, 7);
    EXPECT_TRUE(Must(manager.Commit()).committed);
    EXPECT_THAT(manager.SetInitialStep(Step(9)), Fails(kBadArgument, "before the first step"));
  });
  EXPECT_EQ(job.state[0], 101);
}

TEST(LogSink, GetsPrintableLines) {
  static std::string last;
  SetLogSink([](LogLevel, const std::string& line) { last = line; });
  LogWarning("one\ntwo");
  SetLogSink(nullptr);
  LogWarning("three");
  EXPECT_THAT(last, testing::MatchesRegex("one[^\n]+two"));
}

}  // namespace
}  // namespace stayline::test
