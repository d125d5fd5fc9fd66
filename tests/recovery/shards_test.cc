// Replicas of several shards, as real processes.

#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"

namespace stayline::test {
namespace {

using testing::HasSubstr;

// Shards that have nothing but torchrun's variables to go by, and do not share memory.
class Torchrun : public Cluster {
 protected:
  using Replica = std::vector<std::unique_ptr<Process>>;

  Torchrun() { StartLighthouse(); }

  // The replica's name is "`node`-29500".
  Replica Launch(const std::string& node, int shards = 2) {
    Replica replica;
    for (int shard = 0; shard < shards; ++shard) {
      replica.push_back(Worker("", words_,
                               {{"RANK", absl::StrCat(shard)},
                                {"WORLD_SIZE", absl::StrCat(shards)},
                                {"MASTER_ADDR", node},
                                {"MASTER_PORT", "29500"},
                                {"STAYLINE_TRANSPORT", "tcp"}}));
    }
    return replica;
  }

  void Begin() {
    a_ = Launch("a");
    b_ = Launch("b");
    AwaitTraining("ab");
  }

  void Recover() {
    AwaitTraining("a");
    b_ = Launch("b");
    AwaitTraining("ab");
  }

  // Has both replicas leave, and checks every shard's state.
  void CheckState() {
    for (const Replica* replica : {&a_, &b_}) {
      replica->back()->Signal(kLeaveSignal);
      const int64_t steps = std::stol(replica->front()->AwaitOutput("left with "));
      for (const auto& shard : *replica) {
        EXPECT_EQ(shard->AwaitOutput("left with "), ReferenceResult(words_, steps));
        EXPECT_EQ(shard->Wait().code, kExitDrained);
      }
    }
  }

  Replica a_;
  Replica b_;
};

TEST_F(Torchrun, WithATokenShardsHealingAndVotesWorkOverTls) {
  variables_["STAYLINE_TOKEN"] = "0123456789abcdef0123456789abcdef";
  words_ = 400'000;
  StartLighthouse();
  Begin();
  b_[1]->Signal(SIGKILL);
  Recover();

  variables_["STAYLINE_ENCRYPT"] = "0";
  const Replica plain = Launch("c");
  EXPECT_THAT(plain[0]->AwaitOutput("STAYLINE_ENCRYPT has "), HasSubstr("'0' here, and '1' on"));
  CheckState();
}

TEST_F(Torchrun, TheDeathOfEitherShardEndsItsReplicaAndTheOtherGoesOn) {
  Begin();
  for (const int victim : {1, 0}) {
    b_[victim]->Signal(SIGKILL);
    EXPECT_EQ(b_[1 - victim]->Wait().code, 1);
    EXPECT_THAT(b_[1 - victim]->output(),
                HasSubstr(absl::StrCat("replica b-29500 is over: lost shard ", victim)));
    Recover();
  }
  EXPECT_THAT(lighthouse_->output(), Not(HasSubstr("no heartbeat")));
  CheckState();
}

TEST_F(Torchrun, AFrozenShardEndsItsReplica) {
  Begin();
  b_[1]->Signal(SIGSTOP);
  b_[0]->AwaitOutput("lost shard 1: no heartbeat for 2s");
  Recover();
  CheckState();
}

TEST_F(Torchrun, AReplicaThatIsFrozenWholeComesBack) {
  Begin();
  for (const auto& shard : b_) shard->Signal(SIGSTOP);
  AwaitTraining("a");
  for (const auto& shard : b_) shard->Signal(SIGCONT);
  AwaitTraining("ab");
  CheckState();
}

TEST_F(Torchrun, TheWatchdogEndsASiblingThatIsStuckOutsideTheLibrary) {
  variables_["STAYLINE_WATCHDOG"] = "200ms";
  Begin();
  b_[0]->Signal(kHangSignal);
  b_[0]->AwaitOutput("hanging");
  b_[1]->Signal(SIGKILL);
  EXPECT_EQ(b_[0]->Wait().code, 1);
  EXPECT_THAT(b_[0]->output(), HasSubstr("the watchdog ends this process"));
  AwaitTraining("a");
}

TEST_F(Torchrun, AnotherNumberOfShardsIsRefusedByName) {
  Begin();
  for (const auto& shard : Launch("c", 3)) {
    EXPECT_EQ(shard->Wait().code, 1);
    EXPECT_THAT(shard->output(), HasSubstr("the number of shards is 3 on c-29500, and 2 on"));
  }
  EXPECT_THAT(events_.All(Event::Kind::kAbort), testing::IsEmpty());
}

TEST_F(Torchrun, AShardThatNeverComesIsNamed) {
  const auto lonely =
      Worker("a", 1, {{"STAYLINE_SHARDS", "3"}, {"RANK", "1"}, {"WORKER_TIMEOUT", "2s"}});
  EXPECT_EQ(lonely->Wait().code, 1);
  EXPECT_THAT(lonely->output(), HasSubstr("waiting for shards 0 and 2 of a"));
}

TEST_F(Torchrun, AnOperatorKillsAllShards) {
  Begin();
  ASSERT_TRUE(Process({"stayline", "kill", "--lighthouse", address_, "b-29500"}).Wait().ok());
  for (const auto& shard : b_) EXPECT_EQ(shard->Wait().signal, SIGKILL);
  AwaitTraining("a");
}

TEST(RunWithShards, SetsTorchrunsVariablesAndRestartsAReplicaWhole) {
  Process run({"stayline", "run", "--replicas", "1", "--shards", "2", "--", "sh", "-c", R"(
      case $TORCHELASTIC_RESTART_COUNT$RANK in 00) exec sleep 600;; 01) exit 3;; esac
      echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR ${MASTER_PORT:+port} ${OMP_NUM_THREADS:+threads})"});
  ASSERT_TRUE(run.Wait().ok());
  EXPECT_THAT(run.output(), HasSubstr("replica-0/1 died (status 3); restarting it"));
  EXPECT_THAT(run.output(), HasSubstr("[replica-0/0] 0 0 2 127.0.0.1 port threads\n"));
  EXPECT_THAT(run.output(), HasSubstr("[replica-0/1] 1 1 2 127.0.0.1 port threads\n"));
}

TEST(RunWithShards, SurvivesItsOwnKills) {
  Process run({"stayline", "run", "--replicas", "2", "--min_replicas", "2", "--shards", "2",
               "--kill_every", "50ms", "--max_kills", "6", "--audit_steps", "7", "--",
               Program("recovery_worker"), "1000", "1000"});
  ASSERT_TRUE(run.Wait().ok());
  EXPECT_THAT(run.output(), HasSubstr("faults         6 (6 injected)"));
  for (const char* shard : {"0/0", "0/1", "1/0", "1/1"}) {
    EXPECT_EQ(run.AwaitOutput(absl::StrCat(shard, "] result ")), ReferenceResult(1000, 1000));
  }
}

}  // namespace
}  // namespace stayline::test
