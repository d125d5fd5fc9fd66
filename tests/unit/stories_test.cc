// How quorums form and end, told as stories. See tests/support/story.h for the notation.

#include "tests/support/matchers.h"
#include "tests/support/story.h"

namespace stayline::test {
namespace {

using protocol::Intent;
using protocol::StepKind;
using testing::HasSubstr;

const Intent kValidate = {.kind = StepKind::kReadOnly};
const Intent kFinish = {.kind = StepKind::kFinish};

TEST_F(Story, FreshReplicasAllStartFromOneState) {
  Start("abc");
  Ask("abc");
  EXPECT_EQ(QuorumOf('a'), "");
  EXPECT_THAT(Status().waiting, HasSubstr("just started"));
  Wait(settings_.heartbeat_timeout);
  ASSERT_EQ(QuorumOf('c'), "aBC");
  Rules('c').Healed();
  EXPECT_EQ(Rules('c').Plan({}).contributors.size(), 3);
  EXPECT_TRUE(Rules('a').Plan({}).is_leader);
  EXPECT_FALSE(Rules('c').Plan({}).is_leader);
  EXPECT_THAT(log_,
              HasSubstr("formed at step 0 with a, b (healing) and c (healing), because a asked"));
}

TEST_F(Story, TheFirstQuorumWaitsForAReplicaThatIsLoadingButNotForEver) {
  Start("abc");
  Ask("ab");
  Wait(settings_.join_timeout / 2);
  EXPECT_EQ(Rules('a').waiting().reason, "waiting for c to get ready");
  Wait(settings_.join_timeout / 2);
  EXPECT_EQ(QuorumOf('a'), "aB");
}

TEST_F(Story, SurvivorsDoNotWaitForTheDead) {
  Train("abc", 5);
  Kill("b");
  EXPECT_THAT(Rules('a').revocation(), Fails(kAborted, "b lost its connection"));
  Ask("ac");
  EXPECT_EQ(QuorumOf('a'), "ac");
}

TEST_F(Story, AFrozenReplicaIsEvictedAndHealsWhenItThaws) {
  Train("abc", 5);
  Freeze("c");
  Wait(settings_.heartbeat_timeout - lighthouse::Rules::kTick);
  EXPECT_OK(Rules('a').revocation());
  EXPECT_THAT(Status().waiting, HasSubstr("c has fallen silent"));
  Wait(lighthouse::Rules::kTick);
  EXPECT_THAT(Rules('a').revocation(), Fails(kAborted, "c sent no heartbeat for 2s"));
  Ask("ab");
  Commit("ab");
  Thaw("c");
  EXPECT_THAT(Rules('c').revocation(), Fails(kAborted, "out of date"));
  Ask("c");
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('c'), "abC");
}

TEST_F(Story, ARestartedReplicaWaitsOutAVeryLongStep) {
  Train("ac", 5);
  Start("b");
  Ask("b");
  Wait(3 * settings_.join_timeout);
  EXPECT_EQ(QuorumOf('b'), "");
  EXPECT_EQ(Rules('b').waiting().reason, "waiting for a and c to reach a step boundary");

  Commit("ac");
  Ask("ac");
  ASSERT_EQ(QuorumOf('b'), "aBc");
  Rules('b').Healed();
  EXPECT_FALSE(Rules('b').Plan({}).contributes);
  Commit("abc");
  EXPECT_TRUE(Rules('b').Plan({}).contributes);
  EXPECT_EQ(StepOf('b'), 7);
}

TEST_F(Story, APlannedChangeDoesNotInterruptAMemberThatIsStillCounting) {
  Train("ab", 5);
  Start("c");
  Ask("c");
  Commit("ab", "a");
  Ask("a");
  EXPECT_OK(Rules('b').revocation());
}

TEST_F(Story, ALeaverEndsTheQuorumAtAStepBoundary) {
  Train("abc", 5);
  Rules('b').RequestLeave();
  Commit("abc");
  Depart('b', false);
  Ask("ac");
  EXPECT_EQ(QuorumOf('a'), "ac");
  EXPECT_EQ(StepOf('a'), 6);
  EXPECT_THAT(log_, HasSubstr("because b left"));
}

TEST_F(Story, ADelayedReadyIsIgnored) {
  Train("ab", 5);
  Rules('a').ExitQuorum("");
  const protocol::Ready delayed = Rules('a').Ask({});
  Ask("ab");
  Commit("ab");
  Send('a', delayed);
  EXPECT_EQ(QuorumOf('a'), "ab");
  EXPECT_EQ(QuorumOf('b'), "ab");
  EXPECT_EQ(Status().state, "training");
}

TEST_F(Story, TheVoteReachesOnlyOneWhichDiesWhileTheOthersHeal) {
  Train("abc", 5);
  Commit("abc", "c");
  Ask("abc");
  ASSERT_EQ(QuorumOf('a'), "ABc");
  EXPECT_TRUE(Rules('a').MustStage());
  Kill("c");
  Ask("ab");
  EXPECT_EQ(Status().waiting, "waiting for c to come back with step 6");
  Wait(settings_.heartbeat_timeout);
  ASSERT_EQ(QuorumOf('a'), "ab");
  EXPECT_EQ(Rules('a').slot()->quorum->version.step, 5);
  EXPECT_EQ(Rules('a').slot()->quorum->lost_step, 6);
  EXPECT_THAT(log_, HasSubstr("going back from step 6"));
}

TEST_F(Story, AHalfOverwrittenReplicaIsNoSource) {
  Train("ab", 5);
  Start("c");
  Ask("cab");
  EXPECT_FALSE(Rules('c').MustStage());
  Rules('c').BeginOverwrite();
  Kill("ab");
  Ask("c");
  Wait(2 * settings_.join_timeout);
  EXPECT_EQ(Rules('c').waiting().reason, "no replica that is ready holds a whole state");
}

TEST_F(Story, ACheckpointAtALiveReplicasStepHealsFromIt) {
  Train("a", 5);
  Start("b", {.job = "job", .standing = {.version = Version{Step(5), {.nonce = ~0ULL}}}});
  Ask("ba");
  EXPECT_EQ(QuorumOf('b'), "aB");
}

TEST_F(Story, AJoinerBeforeTheFirstCommitHealsFromTheMembers) {
  Train("a", 0);
  Start("b", {.job = "job", .standing = {.version = Version{Step(0), {.nonce = ~0ULL}}}});
  Ask("ba");
  EXPECT_EQ(QuorumOf('b'), "aB");
}

TEST_F(Story, TimeInAStepThatAFreezeSpoilsIsLost) {
  Train("ab", 1);
  Wait(absl::Seconds(8));
  Commit("ab");
  Wait(settings_.heartbeat_interval());
  const protocol::Figures before = Status().figures;
  EXPECT_NEAR(absl::ToDoubleSeconds(before.useful), 2 * 8, 1);
  Freeze("b");
  Wait(settings_.heartbeat_timeout);
  Ask("a");
  const protocol::Figures after = Status().figures;
  EXPECT_EQ(after.useful, before.useful);
  EXPECT_NEAR(absl::FDivDuration(after.lost - before.lost, settings_.heartbeat_timeout), 2, 0.3);
  EXPECT_EQ(after.failures, 1);
}

TEST_F(Story, TheWaitForAFrozenMemberIsLostThoughTheStepIsKept) {
  Train("ab", 1);
  Wait(absl::Seconds(8));
  Commit("ab");
  SetPace("ab", {.compute_time = settings_.heartbeat_timeout / 2});
  Wait(settings_.heartbeat_interval());
  const protocol::Figures before = Status().figures;
  const QuorumId assigned_by = Rules('a').slot()->quorum->id;
  Freeze("b");
  Wait(settings_.heartbeat_timeout);
  Ask("a", {.assigned_by = assigned_by, .underway = true});
  ASSERT_THAT(log_, testing::HasSubstr("to keep that step"));
  const absl::Duration lost = Status().figures.lost - before.lost;
  EXPECT_NEAR(absl::FDivDuration(lost, settings_.heartbeat_timeout), 1.5, 0.3);
}

TEST_F(Story, TwoPairsOutOfPhaseMakeOneHistory) {
  settings_.join_timeout = absl::Milliseconds(100);
  StartLighthouse();
  Train("abcd", 5);
  Ask("ab");
  Wait(settings_.heartbeat_timeout);
  Commit("ab");
  Ask("cd");
  Wait(10 * settings_.join_timeout);
  EXPECT_EQ(QuorumOf('c'), "");
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('c'), "abCD");
}

TEST_F(Story, NoQuorumStartsFarBelowAConnectedReplica) {
  Start("a", {.job = "job", .standing = {.version = Version{.step = Step(9)}}});
  Start("b", {.job = "job", .standing = {.version = Version{.step = Step(7)}}});
  Start("c", {.job = "job", .standing = {.version = Version{.step = Step(8)}}});
  Ask("b");
  Wait(2 * settings_.join_timeout);
  EXPECT_EQ(Rules('b').waiting().reason, "waiting for the newer state of a");
  Ask("c");
  Wait(settings_.join_timeout);
  EXPECT_EQ(QuorumOf('b'), "Bc");
}

TEST_F(Story, AJoinerThatDiesWaitingIsInNoQuorum) {
  Train("ab", 5);
  Start("c");
  Ask("c");
  Kill("c");
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('a'), "ab");
}

TEST_F(Story, AJoinerThatStopsWaitingIsInNoQuorum) {
  Train("ab", 5);
  Start("c");
  Ask("c");
  Send('c', Rules('c').StopAsking());
  Ask("ab");
  EXPECT_EQ(QuorumOf('a'), "ab");
}

TEST_F(Story, AHungMemberIsLeftOutThoughTheOthersGiveUpAndAskAgain) {
  Train("ab", 5);
  Ask("a");
  Wait(settings_.join_timeout / 2);
  Send('a', Rules('a').StopAsking());
  Ask("a");
  Wait(settings_.join_timeout / 2);
  EXPECT_EQ(QuorumOf('a'), "a");
  EXPECT_THAT(log_, HasSubstr("b was not ready within the join timeout"));
}

TEST_F(Story, WithSlackASlowMemberIsAwaitedLongerAndADeadOneIsNot) {
  Train("abc", 5);
  Rules('a').SetSlack(3 * settings_.join_timeout);
  Kill("c");
  Ask("a");
  Wait(3 * settings_.join_timeout);
  Ask("b");
  ASSERT_EQ(QuorumOf('a'), "ab");

  Commit("ab");
  Ask("a");
  Wait(4 * settings_.join_timeout);
  EXPECT_EQ(QuorumOf('a'), "a");
}

TEST_F(Story, BelowMinReplicasTheJobWaitsAndThenTheJoinerContributes) {
  settings_.min_replicas = 2;
  StartLighthouse();
  Train("ab", 5);
  Kill("b");
  Ask("a");
  Wait(2 * settings_.join_timeout);
  EXPECT_EQ(Rules('a').waiting().reason, "only a is ready, and min_replicas is 2");
  Start("b");
  Ask("b");
  ASSERT_EQ(QuorumOf('a'), "aB");
  EXPECT_EQ(Rules('a').Plan({}).contributors.size(), 2);
}

TEST_F(Story, ARestartedLighthouseTakesOverARunningQuorum) {
  Train("ab", 5);
  const QuorumId first = Rules('a').slot()->quorum->id;
  StartLighthouse();
  Commit("ab");
  Start("c");
  Ask("c");
  Wait(settings_.heartbeat_timeout / 2);
  Connect("ab");
  Wait(settings_.heartbeat_timeout);
  EXPECT_EQ(Status().quorum, first);
  Commit("ab");
  Ask("ab");
  ASSERT_EQ(QuorumOf('c'), "abC");
  EXPECT_GT(Rules('c').slot()->quorum->id.counter, first.counter);
}

TEST_F(Story, ARestartedLighthouseRevokesAQuorumWhoseMemberNeverReturns) {
  Train("ab", 5);
  StartLighthouse();
  Connect("a");
  Wait(settings_.heartbeat_timeout);
  EXPECT_THAT(Rules('a').revocation(), Fails(kAborted, "b did not reconnect"));
  Ask("a");
  EXPECT_EQ(QuorumOf('a'), "a");
}

TEST_F(Story, AWishForChangeDiesWithTheLighthouse) {
  Train("a", 5);
  Start("b");
  Ask("b");
  StartLighthouse();
  Commit("a");
  EXPECT_EQ(QuorumOf('a'), "a");
}

TEST_F(Story, OfTwoHistoriesTheLongerWins) {
  Train("a", 5);
  StartLighthouse();
  Train("b", 2);
  Connect("a");
  EXPECT_FALSE(Rules('a').revocation().ok());
  Ask("a");
  Commit("b");
  Ask("b");
  EXPECT_EQ(QuorumOf('b'), "aB");
}

TEST_F(Story, AReplicaThatReconnectsFirstKeepsItsQuorum) {
  Train("ab", 5);
  Connect("a");
  Wait(2 * settings_.heartbeat_timeout);
  EXPECT_EQ(QuorumOf('a'), "aB");
}

TEST_F(Story, APausedLighthouseEvictsNobody) {
  Train("ab", 5);
  now_ += absl::Minutes(1);
  EXPECT_TRUE(lighthouse_->OnTick(now_).closures.empty());
}

TEST_F(Story, AReadOnlyStepIsRetriedWithoutTheJoiner) {
  settings_.min_replicas = 3;
  StartLighthouse();
  Train("abc", 5);
  Kill("b");
  Start("b");
  Ask("b");
  Ask("ac", kValidate);
  EXPECT_EQ(QuorumOf('b'), "");
  Commit("ac", {}, kValidate);
  EXPECT_EQ(QuorumOf('a'), "") << "two replicas may not train on";
  EXPECT_EQ(StepOf('a'), 5);
  Ask("ac");
  EXPECT_EQ(QuorumOf('b'), "aBc");
}

TEST_F(Story, AReadOnlyVoteThatReachedOnlySomeIsRepeatedByTheRest) {
  Train("abc", 5);
  Commit("abc", "a", kValidate);
  Ask("a");
  Ask("bc", kValidate);
  Commit("bc", {}, kValidate);
  Ask("bc");
  EXPECT_EQ(QuorumOf('a'), "abc");
}

TEST_F(Story, TheLeadersReadOnlyStepComesFirst) {
  Train("b", 5);
  Start("a");
  Ask("ab");
  Commit("ab");
  ASSERT_TRUE(Rules('b').Plan({}).is_leader);
  Ask("a", {.kind = StepKind::kReadOnly, .label = "save"});
  Ask("b", {.kind = StepKind::kReadOnly, .label = "samples"});
  EXPECT_EQ(QuorumOf('b'), "b");
  EXPECT_EQ(QuorumOf('a'), "");
}

TEST_F(Story, TheLastVoteReachesOnlyOneWhichFinishes) {
  Train("ab", 5);
  Commit("ab", "a");
  Ask("b");
  Ask("a", kFinish);
  Commit("ab", {}, kFinish);
  EXPECT_EQ(Rules('a').version(), Rules('b').version());
  EXPECT_EQ(StepOf('b'), 6);
}

TEST_F(Story, TheFinishingVoteReachesOnlyOne) {
  Train("ab", 5);
  Commit("ab", "a", kFinish);
  Ask("b", kFinish);
  Depart('a', true);
  EXPECT_TRUE(Rules('b').holds_final_state());
}

TEST_F(Story, TheJobDoesNotFinishWithoutAReplicaThatIsLoading) {
  Train("a", 5);
  Start("b");
  Commit("a");
  EXPECT_EQ(QuorumOf('a'), "a");
  Commit("a", {}, kFinish);
  Ask("a", kFinish);
  EXPECT_EQ(Status().waiting, "waiting for b to get ready");
  Ask("b");
  EXPECT_EQ(QuorumOf('b'), "aB");
}

TEST_F(Story, AJobStartsFromReplicaZeroHoweverLateThatIs) {
  Start("ab");
  for (const char other : {'a', 'b'}) Rules(other).AwaitFirstReplica();
  Ask("ab");
  Wait(3 * settings_.join_timeout);
  EXPECT_EQ(Status().waiting, "waiting for replica 0, from whose state the job starts");
  Start("z");
  Ask("z");
  EXPECT_EQ(QuorumOf('a'), "ABz");

  Rules('b').Healed();
  Kill("z");
  Ask("ab");
  EXPECT_EQ(QuorumOf('a'), "Ab") << "b has its state, so nobody waits for it again";
}

TEST_F(Story, AReplicaOfAnotherReleaseIsRefusedAndSoIsSuchALighthouse) {
  Start("a", {.job = "job", .protocol_version = 0});
  EXPECT_THAT(Rules('a').dismissal(), Fails(kUnsupported, "the replica speaks version 1"));
  Start("b");
  Rules('b').OnMessage(protocol::Welcome{.protocol_version = 999});
  EXPECT_THAT(Rules('b').dismissal(), Fails(kUnsupported, "the lighthouse speaks version 999"));
}

TEST_F(Story, ARestartLongAfterTheEndDoesNotTrainAgain) {
  for (const std::string run : {"", "first"}) {
    const protocol::Hello hello = {.job = "job", .run_id = run};
    Train("ab", 5, hello);
    Kill("b");
    Ask("a", kFinish);
    Commit("a", {}, kFinish);
    Depart('a', true);
    Wait(2 * settings_.memory);
    ASSERT_TRUE(lighthouse_->Status(now_).empty());
    Start("b", hello);
    EXPECT_THAT(Rules('b').dismissal(), Fails(kJobFinished, "at step 5"));
    Start("c", hello);
    EXPECT_EQ(Rules('c').dismissal().ok(), run.empty()) << "with no id, other names are a new run";
    if (run.empty()) Kill("c");
  }
}

TEST_F(Story, AJobWithCheckpointsMayBeRunForLongerUnderItsOldNames) {
  const protocol::Hello hello = {.job = "job", .keeps_checkpoints = true};
  Train("a", 5, hello);
  Commit("a", {}, kFinish);
  Depart('a', true);
  Wait(2 * settings_.memory);
  Start("a", hello);
  EXPECT_OK(Rules('a').dismissal());
}

TEST_F(Story, ALateRestartIsToldThatItsRunHasFinished) {
  Train("a", 5);
  Commit("a", {}, kFinish);
  Depart('a', true);
  EXPECT_EQ(Status().state, "finished");
  Start("b");
  EXPECT_THAT(Rules('b').dismissal(), Fails(kJobFinished, "at step 5"));
  EXPECT_FALSE(Rules('b').holds_final_state());

  Start("c", {.job = "job", .run_id = "another"});
  Ask("c");
  ASSERT_EQ(QuorumOf('c'), "c");
  EXPECT_EQ(Rules('c').slot()->quorum->lost_step, 0);

  Kill("c");
  Wait(settings_.memory);
  EXPECT_TRUE(lighthouse_->Status(now_).empty());
}

}  // namespace
}  // namespace stayline::test
