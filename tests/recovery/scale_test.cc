// `stayline scale` on real launchers.

#include <csignal>
#include <set>

#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"

namespace stayline::test {
namespace {

using testing::HasSubstr;
using Arguments = std::vector<std::string>;

class Scale : public Cluster {
 protected:
  Scale() { variables_ = {{"STAYLINE_EVENTS", events_.path()}, {"WORKER_STEP", "5ms"}}; }

  // On a busy machine a replica that was left out would be the first to be drained.
  void StartPatientLighthouse() {
    StartLighthouse(
        {"--all_replicas=2", "--heartbeat_timeout_ms=30000", "--least_patience_ms=30000"});
  }

  std::unique_ptr<Process> Launcher(Arguments command) {
    command.insert(command.begin(), {"stayline", "run", "--no_auto_save", "--no_snapshots"});
    command.insert(
        command.end(),
        {"--", "sh", "-c", R"(echo "pid $$"; echo "gpus $CUDA_VISIBLE_DEVICES"; exec "$0" 10)",
         Program("recovery_worker")});
    return std::make_unique<Process>(command, variables_);
  }

  std::unique_ptr<Process> LauncherAtLighthouse(Arguments flags) {
    if (!lighthouse_) StartPatientLighthouse();
    flags.insert(flags.end(), {"--lighthouse", address_});
    return Launcher(flags);
  }

  std::string ScaleTo(const std::string& count, int expected_code = 0) {
    Process process({"stayline", "scale", count, "--lighthouse", address_}, variables_);
    EXPECT_EQ(process.Wait().code, expected_code) << process.output();
    return process.output();
  }

  // A launcher's first report may reach the lighthouse after its two replicas have begun to train.
  void AwaitLauncherOfTwo() {
    AwaitReplicas(2);
    Eventually("the launcher's report", [this] {
      return Process({"stayline", "scale", "2", "--lighthouse", address_}, variables_).Wait().ok();
    });
  }

  // Returns the names of so many replicas, once they have trained together.
  std::set<std::string> AwaitReplicas(int count) {
    std::set<std::string> names;
    events_.AwaitNext("the replicas to train", [&](const Event& event) {
      if (event.kind != Event::Kind::kCommit) return false;
      if (event.participants == count) {
        names.insert(event.replica.text);
      } else {
        names.clear();
      }
      return std::ssize(names) == count;
    });
    return names;
  }
};

TEST_F(Scale, DownAndUpAgainLosesNothingAndTheJobEndsWell) {
  const auto run = LauncherAtLighthouse({"--name", "r", "--replicas", "2"});
  AwaitLauncherOfTwo();
  EXPECT_THAT(ScaleTo("4"), HasSubstr("job default goes from 2 to 4 replicas"));
  AwaitReplicas(4);
  EXPECT_EQ(ScaleTo("4"), "job default has 4 replicas already\n");
  ScaleTo("1");
  for (const char* name : {"r-1", "r-2", "r-3"})
    run->AwaitOutput(name + std::string(" was drained"));
  ScaleTo("2");
  run->AwaitOutput("r-1 rejoined at step");
  kill(std::stoi(run->AwaitOutput("[r-0] pid ")), kStopSignal);
  ASSERT_TRUE(run->Wait().ok());
  const std::string result = run->AwaitOutput("[r-0] result ");
  EXPECT_EQ(result, ReferenceResult(10, std::stoi(result)));
  EXPECT_THAT(run->output(), HasSubstr("faults         0 "));
  EXPECT_THAT(events_.All(Event::Kind::kRollback), testing::IsEmpty());
}

TEST_F(Scale, TheReplicaThatHoldsTheStateStays) {
  const TempFolder folder;
  StartPatientLighthouse();
  variables_["GATE"] = folder / "gate";
  // The first does not come back from its death.
  Process run({"stayline", "run", "--no_auto_save", "--no_snapshots", "--lighthouse", address_,
               "--name", "r", "--replicas", "2", "--", "sh", "-c",
               R"(echo "pid $$"; mkdir "$GATE$STAYLINE_REPLICA" && exec "$0" 10; exec sleep 600)",
               Program("recovery_worker")},
              variables_);
  AwaitLauncherOfTwo();
  kill(std::stoi(run.AwaitOutput("[r-0] pid ")), SIGKILL);
  run.AwaitOutput("[r-0] mkdir: ");
  ScaleTo("1");
  run.AwaitOutput("r-0 was drained");
  kill(std::stoi(run.AwaitOutput("[r-1] pid ")), kStopSignal);
  EXPECT_TRUE(run.Wait().ok());
}

TEST_F(Scale, SeveralLaunchersShareTheChangeAsTheirGpusAllow) {
  variables_["CUDA_VISIBLE_DEVICES"] = "0,1,2,3,4";
  const auto first = LauncherAtLighthouse({"--name", "a", "--replicas", "3"});
  const auto second = LauncherAtLighthouse({"--name", "b", "--replicas", "2"});
  AwaitReplicas(5);
  // Each has reported to the lighthouse by the time that it has heard of the other.
  for (const auto* run : {&first, &second}) (*run)->AwaitOutput("besides this run's");
  EXPECT_THAT(ScaleTo("8", 1), HasSubstr("room for 7 replicas: their GPUs are all given out"));
  EXPECT_THAT(ScaleTo("1", 1), HasSubstr("cannot be scaled below 2"));
  ScaleTo("6");
  EXPECT_EQ(first->AwaitOutput("[a-3] gpus "), "3");
  ScaleTo("2");
  EXPECT_THAT(AwaitReplicas(2),
              testing::ElementsAre(testing::StartsWith("a-"), testing::StartsWith("b-")));
}

TEST_F(Scale, ALauncherWithALighthouseOfItsOwnObeysOnlyThoseWithTheToken) {
  variables_["STAYLINE_TOKEN"] = "a-token-that-is-long-enough-4711";
  const auto run = Launcher({"--replicas", "2", "--min_replicas", "2", "--max_replicas", "2",
                             "--heartbeat_timeout_ms=30000", "--least_patience_ms=30000"});
  const std::string flag = run->AwaitOutput("watch it with: stayline status");
  address_ = flag.empty() ? "127.0.0.1:29510" : flag.substr(flag.rfind(' ') + 1);
  AwaitLauncherOfTwo();
  EXPECT_THAT(ScaleTo("1", 1), HasSubstr("trains only with 2 replicas or more"));
  EXPECT_THAT(ScaleTo("0", 1), HasSubstr("`stayline drain --all`"));
  EXPECT_THAT(ScaleTo("3"), HasSubstr("it will have 1 spare"));
  run->AwaitOutput("replica-2 stands by: it is a spare");
  variables_.erase("STAYLINE_TOKEN");
  EXPECT_THAT(ScaleTo("2", 1), HasSubstr("STAYLINE_TOKEN"));
}

TEST_F(Scale, AJobWithNoLauncherIsToldWhatToDoInstead) {
  variables_.clear();
  Begin("a");
  EXPECT_THAT(ScaleTo("2", 1), HasSubstr("start more of them with the same STAYLINE_LIGHTHOUSE"));
}

}  // namespace
}  // namespace stayline::test
