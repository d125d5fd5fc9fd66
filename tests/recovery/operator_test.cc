// Real processes under drains, kills, spares, checkpoints, and members that live but are no use.

#include <filesystem>

#include "absl/strings/str_format.h"

#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"

namespace stayline::test {
namespace {

using Kind = Event::Kind;
using testing::HasSubstr;
using testing::IsEmpty;

class Operator : public Cluster {
 protected:
  // Runs `stayline COMMAND...` against the lighthouse, and returns what it prints.
  std::string Command(std::vector<std::string> command, int expected_code = 0) {
    command.insert(command.begin(), "stayline");
    Process process(command, {{"STAYLINE_LIGHTHOUSE", address_}});
    EXPECT_EQ(process.Wait().code, expected_code);
    return process.output();
  }

  void ExpectNoStepLost() {
    EXPECT_THAT(events_.All(Kind::kAbort), IsEmpty());
    EXPECT_THAT(events_.All(Kind::kRollback), IsEmpty());
  }

  int64_t StepsCommitted() {
    return std::ranges::max(events_.All(Kind::kCommit), {}, &Event::step).step + 1;
  }

  const TempFolder folder_;
};

TEST_F(Operator, ADrainAndASigtermCostNoStep) {
  variables_ = {{"STAYLINE_AUTO_SAVE", "false"}, {"WORKER_GROUP", "Baby"}};
  Begin("abc");
  EXPECT_EQ(Command({"drain", "a"}), "a leaves at its next step boundary\n");
  EXPECT_EQ(Replica('a').Wait().code, kExitDrained);
  Replica('b').Signal(SIGTERM);
  EXPECT_EQ(Replica('b').Wait().code, kExitDrained);
  EXPECT_THAT(Command({"drain", "c"}, 1), HasSubstr("would lose the state"));
  EXPECT_THAT(Command({"drain", "z"}, 1), HasSubstr("no replica 'z'; it has c"));
  EXPECT_THAT(Command({"drain"}, 1), HasSubstr("or give --all"));
  FinishAndCheck("c");
  ExpectNoStepLost();
}

TEST_F(Operator, SigtermEndsAReplicaThatHasOptedOut) {
  variables_ = {{"STAYLINE_DRAIN_ON_SIGTERM", "0"}};
  Begin("a");
  Replica('a').Signal(SIGTERM);
  EXPECT_EQ(Replica('a').Wait().signal, SIGTERM);
}

TEST_F(Operator, KillEndsEvenAReplicaThatHangs) {
  Begin("ab");
  Replica('b').Signal(kHangSignal);
  Replica('b').AwaitOutput("hanging");
  EXPECT_EQ(Command({"kill", "b"}), "b is killed\n");
  EXPECT_EQ(Replica('b').Wait().signal, SIGKILL);
  FinishAndCheck("a");
}

TEST_F(Operator, AllReplicasGetSigtermTogetherAndTheNextLaunchLosesNoStep) {
  const std::vector<std::string> command = {"stayline",
                                            "run",
                                            "--replicas",
                                            "3",
                                            "--shards",
                                            "2",
                                            "--min_replicas",
                                            "2",
                                            "--drain_on_sigterm",
                                            "--checkpoint_dir",
                                            folder_ / "saved",
                                            "--",
                                            Program("recovery_worker"),
                                            "1000"};
  const Variables variables = {{"STAYLINE_EVENTS", events_.path()}};
  Process first(command, variables);
  events_.AwaitNext("a commit", [](const Event& event) { return event.kind == Kind::kCommit; });
  first.Signal(SIGTERM);
  ASSERT_EQ(first.Wait().code, kExitDrained);

  const int64_t steps = StepsCommitted();
  std::vector<std::string> to_the_end = command;
  to_the_end.push_back(absl::StrCat(steps + 20));
  Process second(to_the_end, variables);
  ASSERT_TRUE(second.Wait().ok());
  EXPECT_THAT(second.output(), HasSubstr(absl::StrCat("resumed from step ", steps, ": ")));
  EXPECT_EQ(second.AwaitOutput("] result "), ReferenceResult(1000, steps + 20));
  ExpectNoStepLost();
}

TEST_F(Operator, WhenAllDieTheJobGoesBackToTheLastCheckpointAndSaysSo) {
  variables_ = {{"STAYLINE_CHECKPOINT_DIR", folder_ / "saved"},
                {"STAYLINE_CHECKPOINT_STEPS", "300"}};
  Begin("ab");
  const Step saved =
      events_
          .AwaitNext("a checkpoint",
                     [](const Event& event) { return event.kind == Kind::kCheckpoint; })
          .step;
  // No later one can get into the copy.
  std::filesystem::create_directory(folder_ / "copy");
  for (const auto& file : std::filesystem::directory_iterator(folder_ / "saved")) {
    if (file.path().filename().string().starts_with(
            absl::StrFormat("step-%010d-", saved.value()))) {
      std::filesystem::copy(file, folder_ / "copy");
    }
  }
  Eventually("the lighthouse to hear of later steps", [&] {
    return std::stol(Command({"status"}).substr(sizeof("job default: training, step"))) > saved + 1;
  });
  for (const char letter : {'a', 'b'}) Kill(letter);
  variables_["STAYLINE_CHECKPOINT_DIR"] = folder_ / "copy";
  Start("ab");
  FinishAndCheck("ab");
  ASSERT_THAT(events_.All(Kind::kRollback), Not(IsEmpty()));
  EXPECT_EQ(events_.All(Kind::kRollback)[0].step, saved);
}

TEST_F(Operator, ASpareWaitsPastItsTimeoutAndStepsIn) {
  variables_ = {{"STAYLINE_MAX_REPLICAS", "2"}};
  Begin("ab");
  const auto spare = Worker("c", words_, {{"WORKER_TIMEOUT", "1s"}});
  spare->AwaitOutput("it is a spare");
  EXPECT_THAT(Command({"status"}), testing::ContainsRegex("c +standby"));
  const absl::Time later = absl::Now() + absl::Seconds(1);
  events_.AwaitNext("its timeout to pass", [&](const Event& event) { return event.time > later; });
  EXPECT_THAT(spare->output(), Not(HasSubstr("did not gather")));
  ExpectNoStepLost();
  Kill('a');
  AwaitTraining("bc");
}

TEST_F(Operator, AMemberThatStaysHungIsEndedWithItsStacksAndNoStepIsRetried) {
  variables_ = {{"WORKER_TIMEOUT", "6s"}};
  Begin("abc", {kUsualPatience});
  events_.AwaitNext("the first steps", [](const Event& event) { return event.step > 5; });
  Replica('b').Signal(kHangSignal);
  EXPECT_EQ(Replica('b').Wait().code, 1);
  EXPECT_THAT(lighthouse_->output(), HasSubstr("b is left out: it has kept the others waiting"));
  EXPECT_THAT(Replica('b').output(),
              testing::AllOf(HasSubstr("left out for being late"), HasSubstr("ObeyInStep")));
  Start("b");
  FinishAndCheck("abc");
  ExpectNoStepLost();
}

TEST_F(Operator, AMemberWhoseMainThreadHangsIsLeftOutAndNamed) {
  variables_ = {{"WORKER_TIMEOUT", "1s"}};
  Begin("abc", {kUsualPatience});
  Replica('b').Signal(kHangSignal);
  Replica('b').AwaitOutput("hanging");
  AwaitTraining("ac");
  EXPECT_THAT(lighthouse_->output(), HasSubstr("rank 1 (b) never arrived"));
  EXPECT_THAT(lighthouse_->output(), HasSubstr("b is left out: it "));
  Replica('b').Signal(kReleaseSignal);
  FinishAndCheck("abc");
}

TEST_F(Operator, AHealThatOutlastsEveryTimeoutEnds) {
  variables_ = {{"WORKER_TIMEOUT", "1500ms"}};
  words_ = 6 << 20;
  Begin("a");
  Replica('a').Signal(kSlowSignal);
  Replica('a').AwaitOutput("trap set");
  Start("b");
  FinishAndCheck("ab");
  EXPECT_GT(events_.All(Kind::kHeal).back().time - events_.All(Kind::kQuorum).back().time,
            absl::Seconds(4));
  ExpectNoStepLost();
}

TEST_F(Operator, APausedLighthouseEvictsNobody) {
  Begin("ab");
  lighthouse_->Signal(SIGSTOP);
  const absl::Time later = absl::Now() + absl::Seconds(3);
  events_.AwaitNext("the heartbeat timeout",
                    [&](const Event& event) { return event.time > later; });
  lighthouse_->Signal(SIGCONT);
  EXPECT_THAT(Command({"status"}), HasSubstr("training"));
  FinishAndCheck("ab");
  EXPECT_THAT(lighthouse_->output(), Not(HasSubstr("no heartbeat")));
  ExpectNoStepLost();
}

}  // namespace
}  // namespace stayline::test
