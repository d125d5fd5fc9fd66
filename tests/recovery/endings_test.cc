// Each way in which a run can end, in the order of the table in docs/concepts/endings.md.

#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>
#include <span>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

#include "checkpoint/folder.h"
#include "checkpoint/shard_files.h"
#include "checkpoint/snapshot_store.h"
#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"
#include "tests/support/census.h"

namespace stayline::test {
namespace {

namespace fs = std::filesystem;
using Kind = Event::Kind;
using Words = std::vector<std::string>;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int kJobSteps = 200;

class Endings : public Cluster {
 protected:
  Endings() {
    variables_ = {{"STAYLINE_EVENTS", events_.path()},
                  {"XDG_STATE_HOME", state_},
                  {"WORKER", Program("recovery_worker")},
                  {"GATE", folder_ / "gate"}};
  }

  // Three replicas of the worker, which go on for ever if `steps` is -1.
  Process& Launch(const Words& flags = {}, int steps = kJobSteps) {
    return Launch(flags, {Program("recovery_worker"), "10", absl::StrCat(steps)});
  }
  Process& Launch(const Words& flags, const Words& program) {
    Words command = {"stayline", "run"};
    if (std::ranges::count(flags, "--replicas") == 0)
      command.insert(command.end(), {"--replicas", "3"});
    command.insert(command.end(), flags.begin(), flags.end());
    command.emplace_back("--");
    command.insert(command.end(), program.begin(), program.end());
    return run_.emplace(command, variables_);
  }
  Process& LaunchScript(const std::string& script, const Words& flags = {}) {
    return Launch(flags, {"sh", "-c", script});
  }

  // How far the job has got, by all commits but the first `earlier`.
  int64_t Committed(size_t earlier = 0) {
    const std::vector<Event> all = events_.All(Kind::kCommit);
    const auto commits = std::span(all).subspan(earlier);
    return commits.empty() ? 0 : std::ranges::max(commits, {}, &Event::step).step + 1;
  }
  void AwaitAll() { AwaitTraining(3); }
  void AwaitTraining(int count) {
    std::set<ReplicaName> seen;
    events_.AwaitNext("all to train", [&](const Event& event) {
      if (event.kind == Kind::kCommit && event.participants == count) seen.insert(event.replica);
      return std::ssize(seen) == count;
    });
  }

  // Returns the step of a snapshot that all shards have.
  int64_t AwaitSnapshot() {
    run_->AwaitOutput("watch it with");  // By then the store has its size.
    int64_t step = 0;
    Eventually("two snapshots", [&] {
      std::error_code error;
      for (const auto& file :
           fs::directory_iterator(absl::StrCat("/proc/", run_->pid(), "/fd"), error)) {
        if (!absl::StrContains(fs::read_symlink(file, error).native(), "stayline-snapshots"))
          continue;
        const auto labels = Must(checkpoint::SnapshotStore::Attach(file.path())).List(0);
        if (labels.size() > 1) step = labels[1].version.step;
      }
      return step > 0;
    });
    return step;
  }

  // Those of all three replicas, which have printed their ids, and `others`. Returns them all.
  std::vector<pid_t> FreezeTrainers(int shards, std::vector<pid_t> others) {
    for (int i = 0; i < 3 * shards; ++i) {
      const std::string shard = shards == 1 ? "" : absl::StrCat("/", i / 3);
      others.push_back(
          std::stoi(run_->AwaitOutput(absl::StrCat("[replica-", i % 3, shard, "] pid "))));
    }
    std::ranges::for_each(others, Freeze);
    return others;
  }

  // None sees another die.
  void KillTrainers(int shards, const std::vector<pid_t>& others) {
    for (const pid_t pid : FreezeTrainers(shards, others)) kill(pid, SIGKILL);
  }

  // Runs the command that the summary ends with, with no fault, and checks where that begins.
  void ExpectResumeAt(int64_t step) {
    const std::string output = run_->output();
    const std::string line = output.substr(output.rfind("\n  ") + 3);
    ASSERT_THAT(output, testing::EndsWith("to resume:\n  " + line));
    for (const char* fault : {"WORKER_EXIT", "WORKER_BAD_SAMPLE", "WORKER_NAN_AT"})
      variables_.erase(fault);
    Process again({"/bin/sh", "-c", "exec " + line}, variables_);
    again.AwaitOutput(absl::StrCat("resumed from step ", step, ": "));
    if (absl::StrContains(line, " -1")) {
      again.Signal(SIGTERM);
      again.Wait();
      return;
    }
    ASSERT_TRUE(again.Wait().ok());
    EXPECT_EQ(again.AwaitOutput("] result "), ReferenceResult(10, kJobSteps));
  }

  void ExpectOnlyLogsLeft() const {
    EXPECT_FALSE(fs::exists(state_ + "/stayline/runs"));
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(state_)) {
      if (!entry.is_directory()) names.insert(entry.path().filename());
    }
    EXPECT_THAT(names, testing::ElementsAre("events.jsonl", "output.log"));
  }

  const TempFolder folder_;
  const std::string state_ = folder_ / "state";
  const std::string saved_ = folder_ / "saved";
  std::optional<Process> run_;
};

TEST_F(Endings, AJobThatFinishesLeavesOnlyItsLogs) {
  ASSERT_TRUE(Launch().Wait().ok());
  EXPECT_EQ(events_.All(Kind::kCheckpoint).size(), 1);
  ExpectOnlyLogsLeft();
}

TEST_F(Endings, OnlyTheLogsOfTheNewestRunsStay) {
  const fs::path ended = state_ + "/stayline/ended";
  for (int age = 1; age <= 25; ++age) {
    const fs::path events = ended / absl::StrCat("old-", age) / "events.jsonl";
    fs::create_directories(events.parent_path());
    std::ofstream(events).close();
    fs::last_write_time(events, fs::file_time_type::clock::now() - std::chrono::hours(age));
  }
  std::ofstream(ended / "old-25/notes.txt").close();
  ASSERT_TRUE(Launch().Wait().ok());
  EXPECT_TRUE(fs::exists(run_->AwaitOutput("stayline report ") + "/events.jsonl"));
  EXPECT_TRUE(fs::exists(ended / "old-19/events.jsonl"));
  EXPECT_FALSE(fs::exists(ended / "old-20"));
  EXPECT_TRUE(fs::exists(ended / "old-25/notes.txt"));
}

TEST_F(Endings, AJobThatFinishesWithNoLauncherLeavesNothingUnlessItsProgramThenFails) {
  StartLighthouse();
  variables_["STAYLINE_LIGHTHOUSE"] = address_;
  ASSERT_TRUE(Process({"recovery_worker", "10", "20"}, variables_).Wait().ok());
  EXPECT_TRUE(fs::is_empty(state_));
  variables_.insert({{"STAYLINE_JOB", "second"}, {"WORKER_EXIT", "finish 0 1"}});
  ASSERT_EQ(Process({"recovery_worker", "10", "20"}, variables_).Wait().code, 1);
  EXPECT_FALSE(fs::is_empty(state_));
}

TEST_F(Endings, AFailureAfterTheFinishKeepsTheLastState) {
  variables_["WORKER_EXIT"] = "finish 0 1";
  EXPECT_EQ(Launch().Wait().code, 1);
  EXPECT_THAT(run_->output(),
              testing::ContainsRegex("cause +after the job had finished, .*told to exit"));
  ExpectResumeAt(kJobSteps);
  ExpectOnlyLogsLeft();
}

TEST_F(Endings, ALastSaveThatFailsIsAFailure) {
  LaunchScript(R"(echo "pid $$"; exec "$WORKER" 10 -1)", {"--checkpoint_dir", saved_});
  AwaitAll();
  fs::remove(saved_);
  std::ofstream(saved_) << "in the way";
  kill(std::stoi(run_->AwaitOutput("[replica-0] pid ")), kStopSignal);
  EXPECT_EQ(run_->Wait().code, 1);
  EXPECT_THAT(run_->output(), HasSubstr("its last state was not saved as asked"));
  EXPECT_THAT(run_->output(), HasSubstr(absl::StrCat("step ", Committed(), ", in ", state_)));
  EXPECT_THAT(run_->output(), HasSubstr(" run --resume " + state_));
}

TEST_F(Endings, ASignalDrainsAndSavesThoughItComesTwice) {
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) {
    const size_t earlier = events_.All(Kind::kCommit).size();
    Launch({}, -1);
    AwaitAll();
    run_->Signal(signal);
    run_->Signal(signal);
    ASSERT_EQ(run_->Wait().code, kExitDrained) << signal;
    ExpectResumeAt(Committed(earlier));
  }
  EXPECT_THAT(events_.All(Kind::kRollback), IsEmpty());
}

TEST_F(Endings, ASignalThatAlsoEndsTheScriptsAroundTheTrainersStillSaves) {
  LaunchScript(R"(echo "group $$"; "$WORKER" 10 -1; echo done)");
  AwaitAll();
  for (const char* replica : {"0", "1", "2"}) {
    kill(-std::stoi(run_->AwaitOutput(absl::StrCat("[replica-", replica, "] group "))), SIGTERM);
  }
  ASSERT_EQ(run_->Wait().code, kExitDrained);
  EXPECT_THAT(run_->output(), Not(HasSubstr("restarting")));
  EXPECT_THAT(run_->output(), HasSubstr(absl::StrCat("saved          step ", Committed(), ",")));
}

TEST_F(Endings, ALauncherThatIsKilledStillHasItsTrainersSaveBeforeTheNextRunBegins) {
  const Words flags = {"--checkpoint_dir", saved_};
  LaunchScript(R"("$WORKER" 10 -1 & echo "pid $!"; wait)", flags);
  AwaitAll();
  const pid_t trainer = std::stoi(run_->AwaitOutput("[replica-1] pid "));
  run_->Signal(SIGKILL);
  run_->Wait();
  const int64_t reached = Committed();
  Launch(flags, -1);
  EXPECT_GE(std::stol(run_->AwaitOutput("resumed from step ")), reached);
  EXPECT_TRUE(HasEnded(trainer));
  run_->Signal(SIGTERM);
  run_->Wait();
}

TEST_F(Endings, ATrainerWhoseOutputIsClosedDrainsAndSaves) {
  LaunchScript(R"({ "$WORKER" 10 -1 2>&1 & echo "pid $!" >&2; wait $!; } |
                  { until [ -e "$GATE" ]; do sleep 0.01; done; exec <&-; echo "closed now"; })",
               {"--replicas", "1", "--checkpoint_dir", saved_});
  AwaitTraining(1);
  std::ofstream(folder_ / "gate").close();
  run_->AwaitOutput("[replica-0] closed ");
  const pid_t trainer = std::stoi(run_->AwaitOutput("[replica-0] pid "));
  kill(trainer, SIGPIPE);  // As its next line of output would bring.
  Eventually("the trainer to end", [&] { return HasEnded(trainer); });
  EXPECT_THAT(Must(checkpoint::Folder(saved_, {}).List()), testing::Not(IsEmpty()));
}

TEST_F(Endings, TrainersSaveByThemselvesIfNothingIsLeftOfTheLauncher) {
  // Not on the default port, where the trainers might come upon another test's lighthouse.
  StartLighthouse({"--all_replicas=3"});
  LaunchScript(R"("$WORKER" 10 -1 & echo "pids $! $PPID"; wait)",
               {"--checkpoint_dir", saved_, "--lighthouse", address_, "--name", "replica"});
  AwaitAll();
  Words pids;
  std::vector<pid_t> trainers;
  for (const char* replica : {"0", "1", "2"}) {
    pids = absl::StrSplit(run_->AwaitOutput(absl::StrCat("[replica-", replica, "] pids ")), ' ');
    trainers.push_back(std::stoi(pids[0]));
  }
  lighthouse_.reset();
  kill(std::stoi(pids[1]), SIGKILL);
  Eventually("the trainers to end", [&] { return std::ranges::all_of(trainers, HasEnded); });
  EXPECT_EQ(Must(checkpoint::Folder(saved_, {}).List()).at(0).step, Committed());
}

TEST_F(Endings, OfShardsThatAreFoundDeadTogetherTheKilledOneIsNamed) {
  LaunchScript(R"(echo "pids $$ $PPID"; exec "$WORKER" 10 -1)",
               {"--replicas", "1", "--shards", "2"});
  AwaitTraining(1);
  const Words first = absl::StrSplit(run_->AwaitOutput("[replica-0/0] pids "), ' ');
  const pid_t second = std::stoi(run_->AwaitOutput("[replica-0/1] pids "));
  const pid_t supervisor = std::stoi(first[1]);
  Freeze(supervisor);
  kill(second, SIGKILL);
  Eventually("its sibling to end", [&] { return HasEnded(std::stoi(first[0])); });
  kill(supervisor, SIGCONT);
  EXPECT_THAT(run_->AwaitOutput(" died ("), testing::StartsWith("SIGKILL"));
  EXPECT_THAT(run_->output(), HasSubstr("replica-0/1 died"));
}

TEST_F(Endings, TheFinishOfAJobThatTheLauncherNeverSawDoesNotCountForTheNext) {
  StartLighthouse({"--all_replicas=1"});
  LaunchScript(R"(kill -STOP $PPID
                  "$WORKER" 10 5 && STAYLINE_JOB=tuning WORKER_EXIT="in 3 0" "$WORKER" 10 5
                  kill -CONT $PPID)",
               {"--replicas", "1", "--lighthouse", address_, "--no_auto_save", "--no_snapshots"});
  EXPECT_EQ(run_->Wait().code, 1);
  EXPECT_THAT(run_->output(), HasSubstr("exited at step 3 without finishing the job"));
}

TEST_F(Endings, ASecondCtrlCKillsAndTheLastSnapshotIsSaved) {
  LaunchScript(R"(echo "pid $$"; exec "$WORKER" 10 -1)", {"--replicas", "1"});
  AwaitSnapshot();
  kill(std::stoi(run_->AwaitOutput("pid ")), kHangSignal);
  run_->AwaitOutput("hanging");
  // As a person would, until it has an effect.
  Eventually("the kill", [&] {
    run_->Signal(SIGINT);
    return absl::StrContains(run_->output(), "killing the replicas");
  });
  EXPECT_EQ(run_->Wait().code, 128 + SIGINT);
  const int64_t saved = std::stol(run_->AwaitOutput("  saved          step "));
  EXPECT_THAT(run_->output(),
              HasSubstr(absl::StrCat("steps ", saved, " to ", Committed(), " are lost")));
  ExpectResumeAt(saved);
}

TEST_F(Endings, WhenAllReplicasAreKilledAtOnceTheJobGoesOnFromMemory) {
  for (const int shards : {1, 2}) {
    // Snapshots can be far apart, so only the restarted replicas have a last step.
    std::ofstream(folder_ / "gate") << -1;
    LaunchScript(R"(steps=$(cat "$GATE"); echo "pid $$"; exec "$WORKER" 10 $steps)",
                 {"--no_auto_save", "--shards", absl::StrCat(shards)});
    const int64_t kept = AwaitSnapshot();
    FreezeTrainers(shards, {});
    const int64_t steps = std::max<int64_t>(1000, Committed() + kJobSteps);
    std::ofstream(folder_ / "gate") << steps;
    KillTrainers(shards, {});
    EXPECT_GE(std::stol(run_->AwaitOutput("resumed from step ")), kept);
    ASSERT_TRUE(run_->Wait().ok());
    EXPECT_THAT(run_->output(), HasSubstr(": the launcher's memory"));
    if (shards == 1) {
      EXPECT_EQ(run_->AwaitOutput("] result "), ReferenceResult(10, steps));
    }
    EXPECT_THAT(events_.All(Kind::kCheckpoint), IsEmpty());
    ExpectOnlyLogsLeft();
  }
}

TEST_F(Endings, TheLastSnapshotIsSavedIfTheLaunchersSecondProcessIsKilledWithTheReplicas) {
  LaunchScript(R"(echo "pid $$"; exec "$WORKER" 10 -1)",
               {"--checkpoint_dir", saved_, "--shards", "2"});
  const int64_t kept = AwaitSnapshot();
  KillTrainers(2, ChildrenOf(run_->pid()));
  EXPECT_EQ(run_->Wait().code, 128 + SIGKILL);
  EXPECT_GE(Must(checkpoint::OpenShardFiles(saved_)).at(1).reader.manifest().version.step, kept);
}

TEST_F(Endings, ALauncherThatGivesUpSavesItsLastSnapshot) {
  LaunchScript(R"(echo "pid $$"; [ ! -e "$GATE" ] && exec "$WORKER" 10 -1)");
  const int64_t kept = AwaitSnapshot();
  std::ofstream(folder_ / "gate").close();
  KillTrainers(1, {});
  EXPECT_EQ(run_->Wait().code, 1);
  const int64_t saved = std::stol(run_->AwaitOutput("  saved          step "));
  EXPECT_GE(saved, kept);
  fs::remove(folder_ / "gate");
  ExpectResumeAt(saved);
}

TEST_F(Endings, TheGracePeriodEndsADrainThatHangs) {
  LaunchScript(R"(echo "pid $$"; exec "$WORKER" 10 -1)",
               {"--replicas", "1", "--grace_period", "0.1"});
  AwaitTraining(1);
  kill(std::stoi(run_->AwaitOutput("pid ")), kHangSignal);
  run_->AwaitOutput("hanging");
  run_->Signal(SIGTERM);
  EXPECT_EQ(run_->Wait().code, 128 + SIGTERM);
  EXPECT_THAT(run_->output(), HasSubstr("are lost"));
}

TEST_F(Endings, ABadSampleStopsTheJobWithItsStateSaved) {
  variables_["WORKER_BAD_SAMPLE"] = "50";
  EXPECT_EQ(Launch().Wait().code, 1);
  EXPECT_THAT(run_->output(),
              testing::ContainsRegex("cause .* sample 50 fails .* it is cut short"));
  EXPECT_THAT(run_->output(), Not(HasSubstr("restarting")));
  ExpectResumeAt(Committed());
}

TEST_F(Endings, ALaterRunDoesNotInheritWhatWasFoundOfAnEarliersSamples) {
  StartLighthouse();
  variables_["WORKER_BAD_SAMPLE"] = "50";
  Launch({"--lighthouse", address_, "--max_skipped_samples", "1"}, -1)
      .AwaitOutput("skipped sample");
  run_->Signal(SIGTERM);
  ASSERT_EQ(run_->Wait().code, kExitDrained);
  variables_.erase("WORKER_BAD_SAMPLE");
  ASSERT_TRUE(Launch({"--lighthouse", address_}).Wait().ok());
  EXPECT_EQ(run_->AwaitOutput("] result "), ReferenceResult(10, kJobSteps));
}

TEST_F(Endings, ASampleThatCrashesItsProcessIsFoundAndSkipped) {
  variables_["WORKER_DEADLY_SAMPLE"] = "50";
  variables_["STAYLINE_MAX_SKIPPED_SAMPLES"] = "1";
  for (const Words& flags :
       {Words{"--replicas", "1"}, Words{"--replicas", "2", "--shards", "2"}, Words()}) {
    for (const char* keep : {"0", "1"}) {
      variables_["STAYLINE_KEEP_STEPS"] = keep;
      ASSERT_TRUE(Launch(flags, 40).Wait().ok());
      EXPECT_THAT(run_->output(), HasSubstr("skipped        sample 50: the process died"));
    }
  }
}

TEST_F(Endings, AnErrorInAStepOnAllIsGivenUpOnWithNoStepLost) {
  variables_["WORKER_EXIT"] = "in 50 3";
  EXPECT_EQ(Launch().Wait().code, 1);
  EXPECT_THAT(run_->output(), testing::ContainsRegex("cause .* exited with status 3"));
  EXPECT_THAT(events_.All(Kind::kRollback), IsEmpty());
  ExpectResumeAt(50);
}

TEST_F(Endings, AnErrorBetweenStepsOnAllGoesBackAndSaysSoAndThenSavesBeforeThatStep) {
  variables_["WORKER_EXIT"] = "together 50 3";
  EXPECT_EQ(Launch({"--no_snapshots"}).Wait().code, 1);
  EXPECT_THAT(run_->output(), HasSubstr("goes back from step 51 to step 0"));
  EXPECT_THAT(run_->output(), HasSubstr("  rollbacks  "));
  EXPECT_THAT(run_->output(), HasSubstr("steps 50 to 51 are lost"));
  ExpectResumeAt(50);
}

TEST_F(Endings, AnErrorThatEndsEachLeaderInTurnLeavesTheStateSaved) {
  variables_["WORKER_EXIT"] = "leader 50 3";
  // A replica that is slow to come back, as one in Python is.
  LaunchScript(R"(mkdir "$GATE-$STAYLINE_REPLICA" 2>/dev/null && exec "$WORKER" 10 200; exit 3)",
               {"--no_snapshots"});
  EXPECT_EQ(run_->Wait().code, 1);
  // The second leader does not know that it is one in a step that it has made up.
  EXPECT_THAT(run_->output(), testing::ContainsRegex("saved          step 5[23],"));
}

TEST_F(Endings, SurvivorsThatAreTooFewSave) {
  LaunchScript(R"([ $REPLICA_GROUP_ID = 1 ] || exec "$WORKER" 10 200
                  mkdir "$GATE" 2>/dev/null && WORKER_EXIT="after 50 3" exec "$WORKER" 10 200; exit 3)",
               {"--min_replicas", "3"});
  EXPECT_EQ(run_->Wait().code, 1);
  EXPECT_THAT(run_->output(), HasSubstr("saved          step 51,"));
}

TEST_F(Endings, AProgramThatExitsWithoutFinishingHasNotSucceeded) {
  variables_["WORKER_EXIT"] = "in 50 0";
  EXPECT_EQ(Launch().Wait().code, 1);
  EXPECT_THAT(run_->output(), HasSubstr("exited at step 50 without finishing the job"));
  ExpectResumeAt(50);
}

TEST_F(Endings, NeitherHasOneThatMadeNoManager) {
  EXPECT_EQ(LaunchScript("true").Wait().code, 1);
  EXPECT_THAT(run_->output(), HasSubstr("no replica made a Manager"));
  ExpectOnlyLogsLeft();
}

// What does not end a run, or keep it from ending.

TEST_F(Endings, AReplicaThatKeepsFailingWhileTheOthersTrainIsTriedAgainLater) {
  LaunchScript(R"([ $REPLICA_GROUP_ID = 1 ] && exit 3; echo "pid $$"; exec "$WORKER" 10 -1)");
  run_->AwaitOutput("restarting it in 3.2s");
  kill(std::stoi(run_->AwaitOutput("[replica-0] pid ")), kStopSignal);
  EXPECT_TRUE(run_->Wait().ok());
}

TEST_F(Endings, AReplicaThatIsStoppedOrStalledIsNotAwaitedAfterTheFinish) {
  LaunchScript(R"([ $REPLICA_GROUP_ID = 1 ] && exec sleep 600
                  [ $REPLICA_GROUP_ID = 2 ] && kill -STOP $$; exec "$WORKER" 10 20)",
               {"--heartbeat_timeout_ms", "500"});
  EXPECT_TRUE(run_->Wait().ok());
  EXPECT_THAT(run_->output(), HasSubstr("killing replica-1, as the job has finished without it"));
}

TEST_F(Endings, ATrainerThatCannotReachItsLauncherStillFinishesTheRun) {
  EXPECT_TRUE(
      LaunchScript(R"(unset STAYLINE_STATUS_PAGE STAYLINE_LAUNCHER_PIPE; exec "$WORKER" 10 20)")
          .Wait()
          .ok());
}

TEST_F(Endings, DeathsWhileTheLighthouseIsAwayDoNotCount) {
  StartLighthouse();
  LaunchScript(R"(echo up; until [ -e "$GATE" ]; do sleep 0.01; done
                  echo life >>"$GATE"; [ $(wc -l <"$GATE") -gt 6 ] && exec "$WORKER" 10 20; exit 1)",
               {"--replicas", "1", "--lighthouse", address_});
  run_->AwaitOutput("up");
  lighthouse_.reset();
  std::ofstream(folder_ / "gate").flush();
  Eventually("six lives", [&] { return fs::file_size(folder_ / "gate") >= 6 * sizeof("life"); });
  StartLighthouse();
  EXPECT_TRUE(run_->Wait().ok());
}

TEST_F(Endings, OutputThatNobodyReadsHoldsUpNeitherTrainingNorASignal) {
  const std::string script = R"(mkfifo "$GATE"; exec 9<>"$GATE"
      exec "$0" run --replicas 3 -- sh -c 'yes 0123456789 | head -n 100000; exec "$WORKER" 10 -1' >&9 2>&9)";
  Process run({"/bin/sh", "-c", script, Program("stayline")}, variables_);
  AwaitAll();
  run.Signal(SIGTERM);
  EXPECT_EQ(run.Wait().code, kExitDrained);
  std::ifstream log(fs::directory_iterator(state_ + "/stayline/runs")->path() / "output.log");
  const std::string text(std::istreambuf_iterator<char>(log), {});
  EXPECT_GT(text.size(), 3'000'000);
  EXPECT_THAT(text.substr(text.size() - 500), HasSubstr("to resume:"));
}

TEST_F(Endings, ARelativeFolderIsFromWhereTheLauncherWasStarted) {
  const std::string script =
      R"(cd "$1" && exec "$0" run --replicas 1 --checkpoint_dir saved -- sh -c 'cd / && exec "$WORKER" 10 20')";
  ASSERT_TRUE(Process({"/bin/sh", "-c", script, Program("stayline"), folder_ / ""}, variables_)
                  .Wait()
                  .ok());
  EXPECT_FALSE(fs::is_empty(saved_));
}

}  // namespace
}  // namespace stayline::test
