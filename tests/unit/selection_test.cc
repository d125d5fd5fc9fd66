// Who trains when not all can or may, told as stories: spares, shrink_only, blame, and operators.

#include "lighthouse/quorum/selection.h"

#include "tests/support/matchers.h"
#include "tests/support/story.h"

namespace stayline::test {
namespace {

using testing::HasSubstr;

const protocol::Hello kTwoAtMost = {.job = "job", .max_replicas = 2};

class Selection : public Story {
 protected:
  void Join(const std::string& replicas, const protocol::Hello& hello = {.job = "job"}) {
    Start(replicas, hello);
    Ask(replicas);
    Wait(settings_.heartbeat_interval());
  }

  // The quorum of `members` fails, as `reporter` cannot reach `peer`.
  void BreakLink(char reporter, char peer, std::string members) {
    Fail(reporter, {peer});
    std::erase(members, reporter);
    Ask(members);
  }
};

TEST_F(Selection, ASpareDisturbsNobodyAndStepsInAtADeath) {
  Train("bc", 3, kTwoAtMost);
  Join("a", kTwoAtMost);
  EXPECT_FALSE(Rules('b').change_is_due());
  EXPECT_EQ(Rules('a').waiting(), (protocol::Waiting{"it is a spare, as max_replicas is 2", true}));
  EXPECT_EQ(Status().replicas[0].state, "standby");
  EXPECT_EQ(Status().waiting, "");
  Ask("bc");
  EXPECT_EQ(QuorumOf('b'), "bc") << "members keep their places";
  Kill("c");
  Ask("b");
  EXPECT_EQ(QuorumOf('a'), "Ab");
}

TEST_F(Selection, ASpareWithALongerHistoryTakesAPlace) {
  Train("ab", 3, kTwoAtMost);
  protocol::Hello ahead = kTwoAtMost;
  ahead.standing.version = {.step = Step(50)};
  Join("c", ahead);
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('c'), "Ac");
}

TEST_F(Selection, ShrinkOnlyHoldsJoinersOffUntilItIsLifted) {
  Train("abc", 3);
  Rules('b').SetShrinkOnly(true);
  Wait(settings_.heartbeat_interval());
  Join("d");
  EXPECT_FALSE(Rules('a').change_is_due());
  Kill("c");
  Ask("ab");
  EXPECT_EQ(QuorumOf('a'), "ab");
  Rules('b').SetShrinkOnly(false);
  Wait(settings_.heartbeat_interval());
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('d'), "abD");
}

TEST_F(Selection, ShrinkOnlyLetsInThoseThatMinReplicasNeeds) {
  const protocol::Hello two = {.job = "job", .min_replicas = 2};
  Train("ab", 3, two);
  Rules('a').SetShrinkOnly(true);
  Kill("b");
  Join("cd", two);
  Ask("a");
  EXPECT_EQ(QuorumOf('a'), "aC");
}

TEST_F(Selection, OneResetLeavesNobodyOut) {
  Train("abc", 3);
  for (int i = 0; i < 5; ++i) {
    BreakLink('c', 'a', "abc");
    Commit("abc");
  }
  EXPECT_THAT(log_, Not(HasSubstr("standby")));
}

TEST_F(Selection, ABrokenLinkLeavesOneOutAndForLongerEachTime) {
  Train("abc", 3);
  BreakLink('a', 'b', "abc");
  BreakLink('a', 'b', "abc");
  for (const int length : {15, 30}) {
    Commit("ac");
    Wait((length - 1) * settings_.heartbeat_timeout);
    EXPECT_EQ(Rules('b').waiting().reason, "a cannot reach b");
    EXPECT_FALSE(Rules('a').change_is_due());
    Wait(2 * settings_.heartbeat_timeout);
    Commit("ac");
    Ask("ac");
    ASSERT_EQ(QuorumOf('b'), "aBc");
    BreakLink('a', 'b', "abc");
  }
}

TEST_F(Selection, TheReplicaThatNobodyReachesGoesAndNotItsReporters) {
  Train("abcd", 3);
  BreakLink('d', 'a', "abcd");
  BreakLink('d', 'a', "abcd");
  ASSERT_EQ(QuorumOf('a'), "abc");
  BreakLink('c', 'a', "abc");
  EXPECT_EQ(QuorumOf('d'), "bcd");
}

TEST_F(Selection, BlameNeverCostsTheOnlyHolder) {
  Train("b", 5);
  Join("ac");
  Commit("b");
  Ask("b");
  for (int i = 0; i < 2; ++i) {
    Fail('a', "b");
    Fail('c', "b");
    Ask("b");
  }
  EXPECT_EQ(QuorumOf('b'), "b");
}

TEST_F(Selection, FailuresThatNameNobodyLeaveEachOutInTurn) {
  Train("abc", 3);
  for (int i = 0; i < 4; ++i) {
    Fail('c');
    Ask("ab");
  }
  ASSERT_EQ(QuorumOf('c'), "bc");
  for (int i = 0; i < 4; ++i) {
    Fail('c');
    Ask("b");
  }
  EXPECT_EQ(QuorumOf('c'), "ac");
}

TEST_F(Selection, AMemberThatOthersTimedOutOnIsNamedAndNotAwaitedAgain) {
  Train("abc", 3);
  Fail('a', "", "b");
  Ask("c");
  Wait(settings_.heartbeat_timeout);
  EXPECT_EQ(QuorumOf('a'), "ac");
  EXPECT_THAT(log_, HasSubstr("b is left out: it lives, but kept the others waiting"));
}

// Otherwise each quorum loses a member, whose return ends the next; and none may ever commit.
TEST_F(Selection, AJoinTimeoutOfZeroDoesNotEvictAMemberThatIsAMomentLate) {
  settings_.join_timeout = absl::ZeroDuration();
  StartLighthouse();
  Train("ab", 3);
  Join("c");
  Commit("ab");
  Ask("a");
  Wait(settings_.heartbeat_interval());
  Ask("b");
  EXPECT_EQ(QuorumOf('a'), "abC");
}

TEST_F(Selection, AnotherNumberOfShardsIsRefusedByName) {
  Train("a", 3, {.job = "job", .shard_count = 2});
  Start("b", {.job = "job", .shard_count = 3});
  EXPECT_THAT(Rules('b').dismissal(), Fails(kRanksDisagree, "shards is 3 on b, and 2 on a"));
  EXPECT_FALSE(Rules('a').change_is_due());
}

TEST_F(Selection, ADrainThatWouldLoseTheStateNeedsForce) {
  Train("ab", 3);
  EXPECT_THAT(Dismiss("x"), Fails(kBadArgument, "no replica 'x'; it has a and b"));
  EXPECT_THAT(Dismiss(""), Fails(kBadArgument, "would lose the state"));
  EXPECT_FALSE(Rules('a').leaving());
  EXPECT_OK(Dismiss("a"));
  EXPECT_TRUE(Rules('a').leaving());
  EXPECT_FALSE(Rules('b').leaving());
  EXPECT_OK(Dismiss("", {.force = true}));
  EXPECT_TRUE(Rules('b').leaving());
}

TEST(Choose, DoesNotWalkBackOneStepAtATime) {
  std::array<lighthouse::Replica, 3> replicas;
  lighthouse::Policy policy;
  for (int i = 0; i < 3; ++i) {
    const ReplicaName name = {std::to_string(i)};
    replicas[i].hello.replica = name;
    replicas[i].version = {.step = Step(5 + i)};
    policy.faults.insert(policy.faults.end(), i, {name, name});
  }
  EXPECT_THAT(Choose({&replicas.at(0), &replicas.at(1), &replicas.at(2)}, policy).chosen,
              testing::ElementsAre(&replicas.at(0), &replicas.at(1)));
}

}  // namespace
}  // namespace stayline::test
