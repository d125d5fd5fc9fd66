// The two programs as their users meet them.

#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/str_split.h"

#include "tests/recovery/cluster.h"
#include "tests/support/census.h"

namespace stayline::test {
namespace {

using testing::HasSubstr;
using Command = std::vector<std::string>;

void ExpectFailure(const Command& command, const std::string& message,
                   const Variables& variables = {}) {
  Process process(command, variables);
  EXPECT_NE(process.Wait().code, 0) << message;
  EXPECT_THAT(process.output(), HasSubstr(message));
}

Command RunShell(const std::string& replicas, const std::string& script) {
  return {"stayline", "run", "--replicas", replicas, "--", "sh", "-c", script};
}

using Cli = Cluster;

TEST_F(Cli, RunSurvivesItsOwnKillsAndSumsUp) {
  Process run({"stayline", "run", "--replicas", "2", "--min_replicas", "2", "--kill_every", "30 ms",
               "--max-kills", "6", "--", Program("recovery_worker"), "1000", "1000"},
              {{"STAYLINE_EVENTS", events_.path()}});
  ASSERT_TRUE(run.Wait().ok());
  EXPECT_EQ(run.AwaitOutput("] result "), ReferenceResult(1000, 1000));
  EXPECT_THAT(run.output(), HasSubstr("the job finished"));
  EXPECT_THAT(run.output(), HasSubstr("steps          1000\n"));
  EXPECT_THAT(run.output(), HasSubstr("faults         6 (6 injected)"));
  EXPECT_THAT(run.output(), HasSubstr("recovery       median"));
  EXPECT_THAT(events_.All(Event::Kind::kRollback), testing::IsEmpty())
      << "the last holder was killed";
  EXPECT_GE(events_.All(Event::Kind::kCommit).size(), 1000);
}

TEST_F(Cli, RunTellsEachEventOnceInPlainWordsAndKeepsTheRestForLater) {
  Process run({"stayline", "run", "--replicas", "3", "--min_replicas", "3",
               "--heartbeat_timeout_ms", "30000", "--kill_every", "30ms", "--max_kills", "1", "--",
               Program("recovery_worker"), "10"});
  const std::string step = run.AwaitOutput(" rejoined at step ");
  run.Signal(SIGTERM);
  ASSERT_EQ(run.Wait().code, kExitDrained);
  EXPECT_THAT(step, testing::MatchesRegex("[0-9]+, with the state of replica-.*"));
  const std::string output = run.output();
  EXPECT_THAT(output,
              testing::ContainsRegex(R"(stayline: replica-. died \(SIGKILL from --kill_every\))"));
  EXPECT_THAT(output, Not(testing::ContainsRegex("quorum|stayline info|\r|\033")));
  for (const char* once : {"training from step 0", " died ", " rejoined "}) {
    EXPECT_NE(output.find(once), std::string::npos) << once;
    EXPECT_EQ(output.find(once), output.rfind(once)) << once;
  }

  const std::string folder = run.AwaitOutput("stayline report ");
  const std::string log(
      std::istreambuf_iterator<char>(std::ifstream(folder + "/output.log").rdbuf()), {});
  EXPECT_THAT(log, testing::AllOf(HasSubstr("job default: quorum "),
                                  HasSubstr("replica-2 of job default has reached")));
  std::multiset<Event::Kind> kinds;
  std::ifstream events(folder + "/events.jsonl");
  Event last;
  for (std::string line; std::getline(events, line);) {
    last = Event::FromLine(line).value();
    kinds.insert(last.kind);
  }
  using enum Event::Kind;
  for (const auto& [kind, count] :
       {std::pair(kRun, 1), {kStart, 4}, {kDeath, 1}, {kExit, 3}, {kInfo, 0}}) {
    EXPECT_EQ(kinds.count(kind), count) << static_cast<int>(kind);
  }
  EXPECT_EQ(std::tuple(last.kind, last.participants, last.reason),
            std::tuple(kEnd, kExitDrained, "SIGTERM"));
}

TEST_F(Cli, RunIsAsQuietOrAsVerboseAsItIsAsked) {
  const auto output = [](const std::string& flag, const Variables& variables) {
    Process run({"stayline", "run", flag, "--heartbeat_timeout_ms=30000", "--",
                 Program("recovery_worker"), "10", "20"},
                variables);
    run.Wait();
    return run.output();
  };
  EXPECT_EQ(output("--quiet", {}), "[replica-0] result " + ReferenceResult(10, 20) + "\n");
  EXPECT_THAT(output("--quiet", {{"WORKER_EXIT", "in 5 0"}}),
              testing::AllOf(HasSubstr("cause          replica-0 exited at step 5"),
                             HasSubstr("to resume:"), Not(HasSubstr("step time"))));
  EXPECT_THAT(output("--verbose", {}), HasSubstr("job default: quorum "));
  EXPECT_THAT(output("--replicas=1", {{"STAYLINE_LOG", "info"}}),
              HasSubstr("has reached the lighthouse"));
}

TEST_F(Cli, RunShowsAWarningOfAllReplicasOnce) {
  Process run({"stayline", "run", "--replicas", "3", "--min_replicas", "3", "--",
               Program("recovery_worker"), "10", "100"},
              {{"WORKER_NAN_AT", "5"}});
  EXPECT_EQ(run.Wait().code, 1);
  const std::vector<std::string> parts = absl::StrSplit(run.output(), "warning: at step 5: ");
  EXPECT_THAT(parts.size() - 1, testing::AllOf(testing::Ge(1), testing::Le(5)))
      << "it has five tries";
}

TEST_F(Cli, RunEndsWithAJobThatStopsAndGivesTheCause) {
  const TempFolder folder;
  // The spare cannot go on by itself, and waits until the launcher stops it.
  Process run(
      {"stayline", "run", "--replicas", "3", "--min_replicas", "2", "--max_replicas", "2",
       "--checkpoint_dir", folder / "saved", "--", Program("recovery_worker"), "1000", "100"},
      {{"WORKER_NAN_AT", "50"}});
  EXPECT_EQ(run.Wait().code, 1);
  EXPECT_THAT(run.output(), HasSubstr("cause          the job stops at step 50: the gradient of"));
  EXPECT_THAT(run.output(), HasSubstr("non-finite     5 "));
  EXPECT_THAT(run.output(), HasSubstr("saved step 50: " + (folder / "saved")));
  EXPECT_THAT(run.output(), Not(HasSubstr("restarting")));
}

TEST_F(Cli, RunStopsIfReplicaZeroNeverStarts) {
  Process run({"stayline", "run", "--replicas", "2", "--join_timeout_ms", "600000", "--", "sh",
               "-c", R"([ "$STAYLINE_REPLICA" = replica-1 ] && exec "$WORKER" 10 20)"},
              {{"WORKER", Program("recovery_worker")}});
  EXPECT_EQ(run.Wait().code, 1);
  EXPECT_THAT(run.output(), HasSubstr("it was to start from the state of replica-0"));
  EXPECT_THAT(run.output(), HasSubstr("steps          0\n"));
}

TEST_F(Cli, RunRaisesItsLimitOnOpenFilesOrSaysWhatItNeeds) {
  const auto under = [](const std::string& limits) {
    return Command{"/bin/sh", "-c",
                   limits + R"(; exec "$0" run --replicas 40 -- sh -c 'ulimit -Sn')",
                   Program("stayline")};
  };
  ExpectFailure(under("ulimit -n 343"),
                "needs up to 344 open files in one process, and the hard limit is 343");
  Process run(under("ulimit -Sn 64; ulimit -Hn 344"));
  run.Wait();
  EXPECT_THAT(run.output(), HasSubstr("[replica-39] 344\n"));
}

TEST_F(Cli, RunPrefixesOutputAndPassesArgumentsAsTheyAre) {
  Command command = RunShell("2", R"(echo "$STAYLINE_REPLICA $0"; printf 'no newline' >&2)");
  command.emplace_back("--replicas $HOME; %s");
  Process run(command);
  run.Wait();
  EXPECT_THAT(run.output(), HasSubstr("[replica-1] replica-1 --replicas $HOME; %s\n"));
  EXPECT_THAT(run.output(), HasSubstr("[replica-0] no newline\n"));
}

TEST_F(Cli, RunPassesListsAndDashesAsTheyAre) {
  for (const Command& start : {Command{"--", "printf"}, Command{"printf"}}) {
    Command command = {"stayline", "run", "--replicas", "1"};
    command.insert(command.end(), start.begin(), start.end());
    command.insert(command.end(), {"<%s>", "[64, 128]", "[]", "--", "", "[x]"});
    Process run(command);
    run.Wait();
    EXPECT_THAT(run.output(), HasSubstr("] <[64, 128]><[]><--><><[x]>\n"));
  }
}

TEST_F(Cli, RunDividesTheGpusAndKeepsThatAcrossRestarts) {
  const char* script =
      R"(echo "$LOCAL_RANK sees $CUDA_VISIBLE_DEVICES in life $TORCHELASTIC_RESTART_COUNT"
      [ $STAYLINE_REPLICA$TORCHELASTIC_RESTART_COUNT$LOCAL_RANK != replica-101 ] || kill -KILL $$)";
  Process run({"stayline", "run", "--replicas", "2", "--shards", "2", "--", "sh", "-c", script},
              {{"CUDA_VISIBLE_DEVICES", "7, 5,GPU-3a,2,1,"}});
  run.Wait();
  EXPECT_THAT(run.output(), HasSubstr("[replica-0/1] 1 sees 7,5 in life 0\n"));
  EXPECT_THAT(run.output(), HasSubstr("[replica-1/1] 1 sees GPU-3a,2 in life 0\n"));
  EXPECT_THAT(run.output(), HasSubstr("[replica-1/1] 1 sees GPU-3a,2 in life 1\n"));
}

TEST_F(Cli, RunRefusesTooFewGpusUnlessTheyMayBeShared) {
  const auto output = [](Variables variables, const Command& flags = {}) {
    Command command = RunShell("3", R"(echo "sees '$CUDA_VISIBLE_DEVICES'")");
    command.insert(command.begin() + 2, flags.begin(), flags.end());
    variables.emplace("CUDA_VISIBLE_DEVICES", "0,1");
    Process run(command, variables);
    run.Wait();
    return run.output();
  };
  EXPECT_THAT(output({}), testing::AllOf(HasSubstr("has 3 processes"), HasSubstr("names 2"),
                                         Not(HasSubstr("sees"))));
  EXPECT_THAT(output({}, {"--share_gpus"}), HasSubstr("[replica-2] sees '0,1'"));
  EXPECT_THAT(output({{"STAYLINE_BACKEND", "host"}}), HasSubstr("[replica-2] sees '0,1'"));
  EXPECT_THAT(output({{"CUDA_VISIBLE_DEVICES", "-1"}}), HasSubstr("[replica-2] sees '-1'"));
}

TEST_F(Cli, RunRestartsAReplicaThatDies) {
  const TempFolder folder;
  Process run(RunShell("1", R"(mkdir "$MARK" 2>/dev/null && kill -SEGV $$; exec "$WORKER" 10 20)"),
              {{"MARK", folder / "mark"}, {"WORKER", Program("recovery_worker")}});
  EXPECT_TRUE(run.Wait().ok());
  EXPECT_THAT(run.output(), HasSubstr("replica-0 died (SIGSEGV); restarting it"));
}

TEST_F(Cli, RunGivesUpOnAReplicaThatCanNeverStart) {
  ExpectFailure(RunShell("1", "exit 3"), "replica-0 died (status 3); giving up on it");
  ExpectFailure({"stayline", "run", "--replicas", "2", "--", "no-such-program"},
                "cannot run 'no-such-program': No such file");
}

TEST_F(Cli, RunEndsWithTheJobThoughARestartIsStillDue) {
  Process run(RunShell("2", R"([ "$STAYLINE_REPLICA" = replica-0 ] && exec "$WORKER" 10 20)"),
              {{"WORKER", Program("recovery_worker")}});
  run.Wait();
  EXPECT_THAT(run.output(), HasSubstr("replica-1 died (status 1); restarting it in 200ms"));
  EXPECT_THAT(run.output(), HasSubstr("the job finished"));
  EXPECT_THAT(run.output(), Not(HasSubstr("after the job had finished")));
}

TEST_F(Cli, AFailedRestartDoesNotEndTheOtherReplicas) {
  const TempFolder folder;
  // Both replicas are running by the time that the second removes the program and dies.
  std::ofstream(folder / "program") << R"(#!/bin/sh
    [ $STAYLINE_REPLICA = replica-0 ] && touch "$0.up" && exec sleep 600
    until [ -e "$0.up" ]; do sleep 0.01; done; rm "$0"; exit 1)";
  std::filesystem::permissions(folder / "program", std::filesystem::perms::owner_all);
  Process run({"stayline", "run", "--replicas", "2", "--", folder / "program"});
  run.AwaitOutput("or its path; giving up on it");
  run.Signal(SIGTERM);
  EXPECT_EQ(run.Wait().code, 1);
}

TEST_F(Cli, RunLeavesNothingBehindOnCtrlC) {
  // The replica ignores SIGTERM, and has a child of its own.
  Process run(RunShell("1", "trap '' TERM; sleep 600 & echo pids $$ $!; wait"));
  const std::vector<std::string> pids = absl::StrSplit(run.AwaitOutput("pids "), ' ');
  for (const std::string& pid : pids) ASSERT_FALSE(HasEnded(std::stoi(pid)));
  run.Signal(SIGINT);
  EXPECT_EQ(run.Wait().code, 130);
  for (const std::string& pid : pids) {
    Eventually("the end of " + pid, [&] { return HasEnded(std::stoi(pid)); });
  }
}

TEST_F(Cli, ReplicasDoNotOutliveAKilledLauncher) {
  Process run(RunShell("1", "echo pid $$; exec sleep 600"));
  const pid_t pid = std::stoi(run.AwaitOutput("pid "));
  ASSERT_FALSE(HasEnded(pid));
  run.Signal(SIGKILL);
  Eventually("the replica's end", [&] { return HasEnded(pid); });
}

TEST_F(Cli, ANamedLighthouseServesRunAfterRunAndShowsThem) {
  StartLighthouse();
  for (const char* job : {"one", "two", "one"}) {
    Process run({"stayline", "run", "--replicas", "2", "--min_replicas", "2", "--job", job,
                 "--lighthouse", " http://" + address_ + "/", "--", Program("recovery_worker"),
                 "10", "20"});
    ASSERT_TRUE(run.Wait().ok());
    EXPECT_EQ(run.AwaitOutput("-1] result "), ReferenceResult(10, 20));
  }
  Start("a");
  AwaitTraining("a");
  Process status({"stayline", "status"}, {{"STAYLINE_LIGHTHOUSE", address_}});
  ASSERT_TRUE(status.Wait().ok());
  EXPECT_THAT(status.output(), HasSubstr("job two: finished, step 20\n"));
  EXPECT_THAT(
      status.output(),
      testing::ContainsRegex("job default: training, step [0-9]+, leader a\n.*  a +training"));
  ExpectFailure({"stayline", "status", "--lighthouse", address_, "--job", "three"},
                "no job 'three'");
}

TEST_F(Cli, WrongFlagsAreNamed) {
  ExpectFailure({"stayline", "walk"}, "walk");
  ExpectFailure({"stayline", "status", "--jsno"}, "--jsno\nSee `stayline status --help`");
  ExpectFailure({"stayline", "run", "train.py"}, "put `python` before");
  ExpectFailure({"stayline", "completion", "tcsh"}, "{bash,zsh,fish}");
  ExpectFailure({"stayline", "run", "--replicas", "2"}, "command is required");
  ExpectFailure({"stayline", "run", "--replicas", "2", "--kil_every", "1s", "--", "true"},
                "--kil_every");
  ExpectFailure({"stayline", "run", "--replicas", "0", "--", "true"}, "--replicas");
  ExpectFailure({"stayline", "run", "--replicas", "2", "--kill_every", "often", "--", "true"},
                "'often'");
  ExpectFailure({"stayline", "run", "--replicas", "2", "--min_replicas", "3", "--", "true"},
                "only 2");
  ExpectFailure({"stayline", "run", "--replicas", "1", "--checkpoint_dir", "", "--", "true"},
                "the name of the checkpoint folder is empty");
  ExpectFailure({"stayline", "run", "--replicas", "1", "--", "true"},
                "the name of the checkpoint folder is empty", {{"STAYLINE_CHECKPOINT_DIR", ""}});
  ExpectFailure({"stayline", "run", "--replicas", "1", "--resume", "/", "--", "true"},
                "give / as --checkpoint_dir instead");
  ExpectFailure({"stayline-lighthouse", "--heartbeat_timeout_ms", "soon"},
                "--heartbeat_timeout_ms");
  ExpectFailure({"stayline-lighthouse", "--bind", "29510"}, "'29510' is not host:port");
  ExpectFailure({"stayline-lighthouse", "--bind", "0.0.0.0:0"}, "--insecure");
}

TEST_F(Cli, WrongSettingsAreNamed) {
  for (const char* variable :
       {"WORLD_SIZE", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE",
        "NUM_REPLICA_GROUPS", "JOB_COMPLETION_INDEX"}) {
    ExpectFailure({"recovery_worker"}, absl::StrCat("by itself, as ", variable, "=2"),
                  {{variable, "2"}});
  }
  ExpectFailure({"recovery_worker"}, "as min_replicas is 2", {{"STAYLINE_MIN_REPLICAS", "2"}});
  ExpectFailure({"recovery_worker"}, "is set but empty", {{"STAYLINE_LIGHTHOUSE", ""}});
  ExpectFailure({"recovery_worker"}, "it has no port", {{"STAYLINE_LIGHTHOUSE", "localhost"}});
  ExpectFailure({"recovery_worker"}, "the name of the checkpoint folder is empty",
                {{"STAYLINE_LIGHTHOUSE", address_}, {"STAYLINE_CHECKPOINT_DIR", " "}});
  ExpectFailure({"recovery_worker"}, "'rdma'; expected auto or tcp",
                {{"STAYLINE_TRANSPORT", "rdma"}});
  ExpectFailure({"recovery_worker"}, "no network interface 'ib9'", {{"STAYLINE_INTERFACE", "ib9"}});
  ExpectFailure({"recovery_worker"}, "cannot open the event log /no/such/folder/log",
                {{"STAYLINE_LIGHTHOUSE", address_}, {"STAYLINE_EVENTS", "/no/such/folder/log"}});
}

TEST_F(Cli, APortInUseAndAMissingLighthouseAreNamed) {
  StartLighthouse();
  ExpectFailure({"stayline-lighthouse", "--bind", address_},
                address_ + ": cannot listen: Address already in use");
  lighthouse_.reset();
  const std::string missing = "cannot reach the lighthouse at " + address_ + ": Connection refused";
  ExpectFailure({"stayline", "status", "--lighthouse", address_}, missing);
  ExpectFailure({"stayline", "run", "--replicas", "1", "--lighthouse", address_, "--", "true"},
                missing);
  ExpectFailure({"recovery_worker"}, missing, {{"STAYLINE_LIGHTHOUSE", address_}});
}

TEST_F(Cli, ALighthouseThatIsStartedWithSigtermIgnoredOutlastsIt) {
  Process daemon(Command{"/bin/sh", "-c", R"(trap '' TERM; exec "$0" --bind 127.0.0.1:0)",
                         Program("stayline-lighthouse")});
  const std::string address = daemon.AwaitOutput("listening on ");
  daemon.Signal(SIGTERM);
  EXPECT_TRUE(Process({"stayline", "status", "--lighthouse", address}).Wait().ok());
  daemon.Signal(SIGINT);
  EXPECT_TRUE(daemon.Wait().ok());
}

TEST_F(Cli, AWrongDataFolderIsNamed) {
  const TempFolder folder;
  ExpectFailure({"fashion_mnist", "--data", folder / "nowhere"},
                "nowhere has no readable train-images");
}

}  // namespace
}  // namespace stayline::test
