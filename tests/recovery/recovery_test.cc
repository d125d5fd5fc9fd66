// Quorum recovery with real processes. The survivors' state has to be that of an undisturbed run,
// or where a step was kept, the same on all.

#include <sys/syscall.h>

#include <cerrno>
#include <filesystem>
#include <set>

#include "nlohmann/json.hpp"

#include "base/fd.h"
#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"
#include "tests/support/census.h"

namespace stayline::test {
namespace {

using Kind = Event::Kind;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

constexpr size_t kManyWords = 4 << 20;

class Recovery : public Cluster, public testing::WithParamInterface<const char*> {
 protected:
  Recovery() { variables_["STAYLINE_TRANSPORT"] = GetParam(); }

  size_t StepsRetried() {
    std::set<QuorumId> quorums;
    for (const Event& abort : events_.All(Kind::kAbort)) quorums.insert(abort.quorum);
    return quorums.size();
  }

  // How often the replica has healed past the start.
  size_t Heals(char replica) {
    return std::ranges::count_if(events_.All(Kind::kHeal), [replica](const Event& event) {
      return event.replica.text[0] == replica && event.step > 0;
    });
  }

  // Makes the replica stall when it has served half of its state.
  void SetTrap(char source) {
    Replica(source).Signal(kTrapSignal);
    Replica(source).AwaitOutput("trap set");
  }

  // Starts `joiner`, and returns the one of a and b that stalls in serving it, and the other.
  std::pair<char, char> StallASourceOf(char joiner) {
    // Either may be asked for the middle of the state.
    SetTrap('a');
    SetTrap('b');
    Start({joiner});
    const auto stalled = [this](char source) {
      return testing::Value(Replica(source).output(), HasSubstr("stalled"));
    };
    Eventually("a stalled source", [&] { return stalled('a') || stalled('b'); });
    return stalled('a') ? std::pair('a', 'b') : std::pair('b', 'a');
  }
};

INSTANTIATE_TEST_SUITE_P(, Recovery, testing::Values("auto", "tcp"),
                         [](const auto& transport) { return transport.param; });

TEST_P(Recovery, Kill) {
  Begin("abc");
  for (const auto& [victim, survivors] :
       {std::pair('a', "bc"), std::pair('b', "ac"), std::pair('c', "ab")}) {
    const size_t heals = Heals(victim);
    Kill(victim);
    AwaitTraining(survivors);
    Start({victim});
    AwaitTraining("abc");
    EXPECT_EQ(Heals(victim), heals + 1);
  }
  FinishAndCheck("abc");
  EXPECT_LE(StepsRetried(), 3);
  EXPECT_THAT(lighthouse_->output(), testing::ContainsRegex("a (lost its connection|has died)"));
  EXPECT_THAT(lighthouse_->output(), Not(HasSubstr("no heartbeat")));
}

// The victim's sockets stay open here, as they do while the kernel frees a large process.
TEST_P(Recovery, ANeighbourReportsADeathBeforeAnySocketCloses) {
  Begin("abc");
  const pid_t victim = Replica('b').pid();
  const Fd process(static_cast<int>(syscall(SYS_pidfd_open, victim, 0)));
  std::vector<Fd> held;
  for (const auto& fd :
       std::filesystem::directory_iterator(absl::StrCat("/proc/", victim, "/fd"))) {
    held.emplace_back(syscall(SYS_pidfd_getfd, process.get(), std::stoi(fd.path().filename()), 0));
    ASSERT_TRUE(held.back().valid() || errno == EBADF);  // It may have closed that one since.
  }
  Replica('b').Signal(SIGKILL);
  lighthouse_->AwaitOutput("b has died, as a saw");
  FinishAndCheck("ac");
}

TEST_P(Recovery, AKeptStepLetsAJoinerHealFromTheSourceThatIsLeft) {
  words_ = kManyWords;
  variables_["STAYLINE_KEEP_STEPS"] = "1";
  Begin("ab");
  const auto [victim, survivor] = StallASourceOf('c');
  const Step step = events_.All(Kind::kQuorum).back().step;
  Replica(survivor).Signal(kReleaseSignal);
  Kill(victim);
  AwaitTraining({survivor, 'c'});
  EXPECT_EQ(events_.All(Kind::kHeal).back().step, step);
  EXPECT_THAT(Replica('c').output(), Not(HasSubstr("could not join the others")));
  EXPECT_EQ(StepsRetried(), 0);
  Replica('c').Signal(kStopSignal);
  EXPECT_EQ(Replica('c').AwaitOutput("result "), Replica(survivor).AwaitOutput("result "));
}

TEST_P(Recovery, FreezeAndThaw) {
  Begin("abc");
  const size_t heals = Heals('b');
  Replica('b').Signal(SIGSTOP);
  AwaitTraining("ac");
  EXPECT_LE(StepsRetried(), 1);
  lighthouse_->AwaitOutput("b sent no heartbeat for 2s");
  Replica('b').Signal(SIGCONT);
  FinishAndCheck("abc");
  EXPECT_EQ(Heals('b'), heals + 1);
}

// The kill reaches the replica alone. Its children, one of them frozen, have to follow.
TEST_P(Recovery, BabyGroups) {
  variables_["WORKER_GROUP"] = "Baby";
  Begin("abc");
  std::vector<pid_t> children;
  Eventually("the spare to be ready", [&] {
    children = ChildrenOf(Replica('a').pid());
    return children.size() == 2 && Census::Take(children[0]).threads > 1 &&
           Census::Take(children[1]).threads > 1;
  });
  kill(children[0], SIGSTOP);
  kill(Replica('a').pid(), SIGKILL);
  for (const pid_t child : children) {
    Eventually("an orphan to die", [=] { return HasEnded(child); });
  }
  AwaitTraining("bc");
  Start("a");
  AwaitTraining("abc");

  // A replica whose children die loses a step, and nothing else.
  const size_t heals = Heals('b');
  const size_t retried = StepsRetried();
  for (const pid_t child : ChildrenOf(Replica('b').pid())) kill(child, SIGKILL);
  Eventually("a step to fail", [&] { return StepsRetried() > retried; });
  FinishAndCheck("abc");
  EXPECT_EQ(Heals('b'), heals);
}

TEST_P(Recovery, LateJoinCostsNoStep) {
  Begin("ab");
  Start("c");
  FinishAndCheck("abc");
  EXPECT_EQ(Heals('c'), 1);
  EXPECT_EQ(StepsRetried(), 0);
}

TEST_P(Recovery, PlannedLeaveCostsNoStep) {
  Begin("abc");
  Replica('a').Signal(kLeaveSignal);
  EXPECT_EQ(Replica('a').Wait().code, kExitDrained);
  EXPECT_THAT(Replica('a').output(), HasSubstr("has left job"));
  FinishAndCheck("bc");
  EXPECT_EQ(StepsRetried(), 0);
}

TEST_P(Recovery, JoinerKilledWhileHealing) {
  words_ = kManyWords;
  Begin("a");
  SetTrap('a');
  Start("b");
  Replica('a').AwaitOutput("stalled");
  Kill('b');
  Replica('a').Signal(kReleaseSignal);
  AwaitTraining("a");
  EXPECT_EQ(Heals('b'), 0);
  EXPECT_LE(StepsRetried(), 1);
  Start("b");
  FinishAndCheck("ab");
}

TEST_P(Recovery, SourceKilledWhileHealing) {
  words_ = kManyWords;
  Begin("ab");
  const auto [victim, survivor] = StallASourceOf('c');
  Replica(survivor).Signal(kReleaseSignal);
  Kill(victim);
  FinishAndCheck({survivor, 'c'});
  EXPECT_EQ(Heals('c'), 1);
}

TEST_P(Recovery, OnlySourceKilledWhileHealingLeavesTheOldStateWhole) {
  words_ = kManyWords;
  Begin("ab");
  Replica('b').Signal(SIGSTOP);
  AwaitTraining("a");
  const Step ahead = events_.AwaitNext("a lead", [](const Event&) { return true; }).step;
  SetTrap('a');
  Replica('b').Signal(SIGCONT);
  Replica('a').AwaitOutput("stalled");
  Kill('a');
  FinishAndCheck("b");
  const std::vector<Event> rollbacks = events_.All(Kind::kRollback);
  ASSERT_THAT(rollbacks, SizeIs(1));
  EXPECT_GT(rollbacks[0].step, 0);
  EXPECT_LE(rollbacks[0].step, ahead);
}

TEST_P(Recovery, BelowMinReplicasAndBack) {
  Begin("ab", {"--min_replicas", "2"});
  Kill('b');
  Replica('a').AwaitOutput("only a is ready, and min_replicas is 2");
  Process status({"stayline", "status", "--json", "--lighthouse", address_});
  ASSERT_TRUE(status.Wait().ok());
  const nlohmann::json job = nlohmann::json::parse(status.output())["jobs"][0];
  EXPECT_EQ(job["waiting"], "only a is ready, and min_replicas is 2");
  EXPECT_EQ(job["replicas"][0]["state"], "waiting");
  Start("b");
  FinishAndCheck("ab");
  for (const Event& commit : events_.All(Kind::kCommit)) EXPECT_EQ(commit.participants, 2);
}

TEST_P(Recovery, Veto) {
  Begin("abc");
  Replica('b').Signal(kVetoSignal);
  Replica('b').AwaitOutput("told to veto");
  FinishAndCheck("abc");
  const std::vector<Event> aborts = events_.All(Kind::kAbort);
  ASSERT_THAT(aborts, SizeIs(3));
  for (const Event& abort : aborts) {
    EXPECT_EQ(abort.step, aborts[0].step);
    EXPECT_THAT(abort.reason,
                HasSubstr(abort.replica.text == "b" ? "told to veto" : "vetoed by b"));
  }
}

TEST_P(Recovery, BrokenConnectionsBetweenLiveReplicasCostOneStep) {
  Begin("abc");
  Replica('c').Signal(kResetSignal);
  Replica('c').AwaitOutput("told to reset");
  FinishAndCheck("abc");
  EXPECT_EQ(StepsRetried(), 1);
}

TEST_P(Recovery, RestartAfterTheJobFinished) {
  Begin("ab");
  Kill('b');
  FinishAndCheck("a");
  const size_t quorums = events_.All(Kind::kQuorum).size();
  Start("b");
  EXPECT_TRUE(Replica('b').Wait().ok());
  EXPECT_THAT(Replica('b').output(), HasSubstr("has finished, at step"));
  EXPECT_THAT(events_.All(Kind::kQuorum), SizeIs(quorums));
}

TEST_P(Recovery, LighthouseKilledAndRestarted) {
  Begin("abc");
  const QuorumId quorum = AwaitTraining("abc").quorum;
  lighthouse_->Signal(SIGKILL);
  ASSERT_EQ(lighthouse_->Wait().signal, SIGKILL);
  Replica('a').AwaitOutput("cannot reach the lighthouse");
  for (int i = 0; i < 10; ++i) AwaitTraining("abc");

  StartLighthouse();
  for (const char replica : {'a', 'b', 'c'}) {
    Replica(replica).AwaitOutput("reached the lighthouse again");
  }
  EXPECT_EQ(AwaitTraining("abc").quorum, quorum);
  EXPECT_THAT(events_.All(Kind::kAbort), IsEmpty());

  Kill('a');
  EXPECT_GT(AwaitTraining("bc").quorum, quorum);
  Start("a");
  FinishAndCheck("abc");
}

TEST_P(Recovery, AFailureWhileTheLighthouseIsDownWaitsForIt) {
  Begin("ab");
  lighthouse_->Signal(SIGKILL);
  lighthouse_->Wait();
  Kill('b');
  Replica('a').AwaitOutput("is waiting to train: cannot reach the lighthouse");
  StartLighthouse();
  FinishAndCheck("a");
}

TEST_P(Recovery, TheJobFinishesAfterTheLighthouseHasStoppedCleanly) {
  Begin("ab");
  lighthouse_->Signal(SIGTERM);
  EXPECT_TRUE(lighthouse_->Wait().ok());
  FinishAndCheck("ab");
  EXPECT_THAT(events_.All(Kind::kAbort), IsEmpty());
}

TEST_P(Recovery, AReplacementWaitsOutAVanishedPredecessor) {
  Begin("ab");
  Replica('b').Signal(SIGSTOP);
  const std::unique_ptr<Process> replacement = Worker("b", words_);
  replacement->AwaitOutput("joined at step");
  lighthouse_->AwaitOutput("b sent no heartbeat");
  Replica('b').Signal(SIGCONT);
  EXPECT_EQ(Replica('b').Wait().code, 1);
  EXPECT_THAT(Replica('b').output(), HasSubstr("already has a live replica named 'b'"));
  replacement->Signal(kLeaveSignal);
  FinishAndCheck("a");
}

TEST_P(Recovery, MisfitsAreRefusedAndTheJobDoesNotNotice) {
  Begin("ab");
  const QuorumId quorum = AwaitTraining("ab").quorum;
  const std::unique_ptr<Process> twin = Worker("a", words_);
  const std::unique_ptr<Process> larger = Worker("c", words_ + 1);
  EXPECT_EQ(twin->Wait().code, 1);
  EXPECT_THAT(twin->output(), HasSubstr("already has a live replica named 'a'"));
  EXPECT_EQ(larger->Wait().code, 1);
  EXPECT_THAT(larger->output(), HasSubstr("'model' is uint64[1001] here, and uint64[1000] on"));
  EXPECT_EQ(AwaitTraining("ab").quorum, quorum);
  FinishAndCheck("ab");
}

}  // namespace
}  // namespace stayline::test
