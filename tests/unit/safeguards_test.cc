// What a Manager does about members that live but do harm, and about settings that are wrong.

#include <future>

#include "manager/settings.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

TEST(Vetoes, AReplicaThatVetoesEveryStepStopsAndTheOthersGoOn) {
  Job(3, {.max_vetoes = 4}).Run([](Manager& manager, int i) {
    for (int attempt = 0; attempt < 4; ++attempt) {
      ASSERT_OK(manager.StartStep());
      if (i == 1) manager.ReportError(absl::InternalError("bad disk"));
      EXPECT_FALSE(Must(manager.Commit()).committed);
    }
    if (i != 1) return Pass(manager);
    EXPECT_THAT(manager.StartStep(), Fails(kAborted,
                                           "kept 4 steps in a row from committing; the "
                                           "last: vetoed: bad disk"));
  });
}

TEST(Vetoes, ACommitStartsTheCountAgain) {
  Job(1, {.max_vetoes = 2}).Run([](Manager& manager, int) {
    for (int i = 0; i < 3; ++i) {
      ASSERT_OK(manager.StartStep());
      manager.ReportError(absl::InternalError("now and then"));
      ASSERT_OK(manager.Commit());
      Pass(manager);
    }
  });
}

TEST(Vetoes, AReadOnlyStepInBetweenDoesNotStartTheCountAgain) {
  Job job(1, {.max_vetoes = 2});
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK(job[0].StartReadOnlyStep());
    EXPECT_OK(Must(job[0].Commit()).reason);
    ASSERT_OK(job[0].StartStep());
    job[0].ReportError(absl::InternalError("always"));
    ASSERT_OK(job[0].Commit());
  }
  EXPECT_THAT(job[0].StartStep(), Fails(kAborted, "kept 2 steps in a row"));
}

TEST(Identity, AJoinerWithAnotherSettingIsRefusedWithTheLineThatDiffers) {
  Job job(1);
  ASSERT_OK(job[0].RegisterSetting("the optimizer", "momentum 0.9\nrate 0.1\ndecay 0"));
  ASSERT_OK(job[0].RegisterSetting("only here", "1"));
  Pass(job[0]);
  ASSERT_OK(job.Add().RegisterSetting("the optimizer", "momentum 0.9\nrate 0.2\ndecay 1"));
  const absl::Status refusal = job[1].StartStep().status();
  EXPECT_THAT(refusal,
              Fails(kRanksDisagree, "the optimizer has 'rate 0.2' here, and 'rate 0.1' on 0"));
  EXPECT_THAT(refusal, Fails(kRanksDisagree, "--resume_anyway"));
  EXPECT_EQ(job.state[1], 101);
  Pass(job[0]);
  EXPECT_THAT(job[0].RegisterSetting("late", ""), Fails(kBadArgument, "before the first step"));
}

TEST(Healing, AJoinerThatIsStuckInAHookIsTimedOut) {
  Job job(1, {.initial_step = Step(5), .timeout = absl::Seconds(1)});
  job.Add();
  std::promise<void> timed_out;
  job.Run([&](Manager& manager, int i) {
    const auto load = [&](const std::string&) {
      timed_out.get_future().wait();
      return absl::InternalError("too late");
    };
    ASSERT_OK(manager.RegisterState("slow", {.save = [] { return State{}; }, .load = load}));
    if (i == 1) {
      EXPECT_FALSE(manager.StartStep().ok());
      return;
    }
    ASSERT_OK(manager.StartStep());
    manager.Submit(Operation::Barrier());
    EXPECT_THAT(Must(manager.Commit()).reason, Fails(kDeadline, "1s in the step that heals 1"));
    timed_out.set_value();
  });
}

TEST(Settings, ThatAreOutOfRangeAreNamed) {
  const auto resolve = [](ManagerOptions options) {
    options.lighthouse = "127.0.0.1:1";
    return Resolve(options).status();
  };
  EXPECT_OK(resolve({}));
  EXPECT_THAT(resolve({.min_replicas = 3, .max_replicas = 2}),
              Fails(kBadArgument, "max_replicas is 2"));
  EXPECT_THAT(resolve({.replica = "a", .shard = 2, .shard_count = 2}),
              Fails(kBadArgument, "no shard 2 of 2"));
  EXPECT_THAT(resolve({.replica = "a", .shard_count = 1025}),
              Fails(kBadArgument, "the limit is 1024"));
  EXPECT_THAT(resolve({.shard_count = 2}), Fails(kBadArgument, "find each other by its name"));
  EXPECT_THAT(resolve({.max_vetoes = 0}), Fails(kBadArgument, "max_vetoes is 0"));
  EXPECT_OK(resolve({.checkpoints = {.steps = 5}}));
  EXPECT_THAT(resolve({.checkpoints = {.steps = 5, .auto_save = false}}),
              Fails(kBadArgument, "need a folder"));
}

TEST(Limits, ALayoutPastTheMessageLimitIsRefusedAtOnce) {
  Job job(1);
  ASSERT_OK(job[0].RegisterState(
      "huge", {.signature = std::string(16 << 20, 's'), .save = [] { return State{}; }}));
  EXPECT_THAT(job[0].StartStep(), Fails(kBadArgument, "the limit is 16777216"));
}

}  // namespace
}  // namespace stayline::test
