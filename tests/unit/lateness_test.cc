// Who is left out for being late, and what becomes of it, on the real rules.

#include "absl/strings/ascii.h"
#include "gmock/gmock.h"

#include "protocol/timing.h"
#include "tests/support/story.h"

namespace stayline::test {
namespace {

using absl::Milliseconds;
using absl::Seconds;
using testing::HasSubstr;
using testing::Not;

class Late : public Story {
 protected:
  static constexpr protocol::Pace kWaits = {.waits = true, .patience = Milliseconds(150)};
  static constexpr protocol::Pace kBusy = {.timeout = Seconds(60)};

  void Hold(const std::string& waiting, const std::string& busy,
            const protocol::Pace& pace = kBusy) {
    SetPace(waiting, kWaits);
    SetPace(busy, pace);
  }
  // The others go on without `late`.
  void LeaveOut(const std::string& others, const std::string& late,
                const protocol::Pace& pace = kBusy) {
    Hold(others, late, pace);
    Wait(Seconds(2));
    Ask(others);
    SetPace(others, {});
    for (int i = 0; i < 2; ++i) Commit(others);
  }
  std::string Members() { return absl::AsciiStrToLower(QuorumOf('a')); }
  bool Leads(char replica) { return Rules(replica).Plan({}).is_leader; }
};

TEST_F(Late, TheOthersGoOnAfterASecondAndAHalfAndItHealsWhenItIsBack) {
  Train("abc", 3);
  Hold("ab", "c");
  Wait(Milliseconds(1400));
  EXPECT_EQ(Members(), "abc");
  Wait(Milliseconds(200));
  Ask("ab");
  EXPECT_EQ(Members(), "ab");
  EXPECT_EQ(Status().replicas[2].state, "late");
  Commit("ab");
  Ask("c");
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('c'), "abC");
}

TEST_F(Late, NobodyIsLeftOutOfAPhaseThatIsSlowOnAllOrOnMost) {
  Train("abc", 3);
  for (const auto& [waiting, busy] : {std::pair("", "abc"), {"abc", ""}, {"a", "bc"}}) {
    Hold(waiting, busy);
    Wait(Seconds(30));
    EXPECT_EQ(Members(), "abc") << log_;
  }
}

TEST_F(Late, OneThatHasJustEndedALongCallGetsItsTimeToCompute) {
  Train("ab", 3);
  Hold("ab", "");
  Wait(Seconds(30));
  SetPace("b", kBusy);
  Wait(Seconds(1));
  EXPECT_EQ(Members(), "ab");
}

TEST_F(Late, TheWaitFollowsTheStepsTheHealAndHowOftenItWasLate) {
  Train("ab", 3);
  const auto expect_wait = [this](const protocol::Pace& waiter, const protocol::Pace& late,
                                  int seconds) {
    SetPace("a", waiter);
    SetPace("b", late);
    Wait(Seconds(seconds - 0.1));
    EXPECT_EQ(Members(), "ab") << seconds;
    Wait(Seconds(0.2));
    EXPECT_EQ(Members(), "") << seconds;
    Ask("ba");
    Commit("ab");
  };
  expect_wait({.waits = true, .patience = Seconds(6)}, kBusy, 6);
  expect_wait({.waits = true, .heal_time = Seconds(9)}, kBusy, 9);
  expect_wait(kWaits, {.times_late = 1}, 3);
}

TEST_F(Late, NeverBelowTheMinimumNorOutsideTrainingNorTwiceInAStep) {
  Train("abc", 3, {.job = "job", .min_replicas = 3});
  Hold("ab", "c");
  Wait(Seconds(30));
  EXPECT_EQ(Members(), "abc");

  Kill("abc");
  StartLighthouse();
  Train("abcd", 3);
  Hold("", "d");
  SetPace("abc", {.waits = true, .patience = absl::InfiniteDuration()});
  Wait(Seconds(30));
  EXPECT_EQ(Members(), "abcd");

  SetPace("abc", kWaits);
  Wait(Seconds(2));
  Ask("abc");
  Hold("ab", "c");
  Wait(Seconds(30));
  EXPECT_EQ(Members(), "abc");
}

TEST_F(Late, ALateLeaderHasNoSuccessorUntilItIsBackDeadOrTimedOut) {
  const std::array<std::function<void()>, 3> ends = {[this] { Ask("a"); }, [this] { Kill("a"); },
                                                     [this] { Wait(Seconds(60)); }};
  for (const auto& end : ends) {
    StartLighthouse();
    Train("abc", 3);
    LeaveOut("bc", "a");
    EXPECT_FALSE(Leads('b') || Leads('c'));
    end();
    Wait(Milliseconds(100));
    Commit("bc");
    Ask("bc");
    EXPECT_TRUE(Leads('b')) << log_;
  }
}

TEST_F(Late, AValidationWaitsForALeaderThatIsLateBetweenSteps) {
  Train("abc", 3);
  LeaveOut("bc", "a", {.timeout = Seconds(60), .between_steps = true});
  const protocol::Intent validation = {.kind = protocol::StepKind::kReadOnly};
  EXPECT_FALSE(Rules('b').CheckSlot(validation).ok());
  Ask("bc", validation);
  Wait(Seconds(30));
  EXPECT_EQ(Status().waiting, "waiting for the leader, a, which is late");
  Ask("a");
  EXPECT_EQ(QuorumOf('b'), "bc");
  EXPECT_TRUE(Leads('b'));
}

TEST_F(Late, ItIsEndedAfterItsTimeoutWhichDoublesEachTime) {
  Train("ab", 3);
  for (const int allowance : {60, 120}) {
    log_.clear();
    LeaveOut("a", "b");
    Wait(Seconds(allowance - 1));
    EXPECT_THAT(log_, Not(HasSubstr("told to end")));
    Wait(Seconds(1));
    EXPECT_THAT(log_, HasSubstr("b is told to end"));
    Kill("b");
    Start("b");
    Ask("ba");
    Commit("ab");
  }
}

TEST_F(Late, ItIsNotEndedOnceItMayBeTheLastHolder) {
  Train("ab", 3);
  LeaveOut("a", "b");
  Kill("a");
  Wait(Seconds(200));
  EXPECT_THAT(log_, Not(HasSubstr("told to end")));
}

TEST_F(Late, AJoinerTakesAShareIfItsHealIsQuickerThanThat) {
  const protocol::Hello hello = {.job = "job"};
  Train("ab", 3);
  for (const auto& [heal_ms, contributes] : {std::pair(400, false), {200, true}}) {
    SetPace("ab", {.compute_time = Seconds(1), .heal_time = Milliseconds(heal_ms)});
    Start("c", hello);
    for (const char replica : {'a', 'b', 'c'}) Rules(replica).SetAssignsSamples();
    Wait(Milliseconds(100));
    Ask("cab");
    EXPECT_EQ(Rules('c').slot()->self().contributes, contributes);
    Kill("c");
    Ask("ab");
  }
}

TEST(Timing, PatienceFollowsRecentStepsAndLeavesOutWhatAFaultHasCost) {
  protocol::Timing timing;
  absl::Time now = absl::UnixEpoch();
  const auto step = [&](absl::Duration time, uint64_t quorum) {
    timing.OnStart(protocol::StepKind::kTrain, now);
    timing.OnEnd(QuorumId{.counter = quorum}, now += time);
  };
  const auto patience_after = [&](absl::Duration computing, absl::Duration slack = {}) {
    timing.OnStart(protocol::StepKind::kTrain, now);
    timing.Sample(false, slack, now);
    return timing.Sample(true, slack, now + computing).patience;
  };
  step(Seconds(1), 1);
  EXPECT_EQ(patience_after({}), Seconds(20));
  for (const int seconds : {1, 2, 1}) step(Seconds(seconds), 1);
  EXPECT_EQ(patience_after({}), Seconds(6));
  step(Seconds(50), 2);
  EXPECT_EQ(patience_after({}), Seconds(6));
  EXPECT_EQ(patience_after(Seconds(10)), Seconds(30));
  EXPECT_EQ(patience_after({}, Seconds(1)), absl::InfiniteDuration());
}

}  // namespace
}  // namespace stayline::test
