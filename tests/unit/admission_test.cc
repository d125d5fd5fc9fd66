// Whom the lighthouse lets into a job.

#include "tests/support/matchers.h"
#include "tests/support/story.h"

namespace stayline::test {
namespace {

using Admission = Story;

const protocol::Hello kAnotherA = {.job = "job", .replica = {"a"}};

TEST_F(Admission, ASecondLiveReplicaOfOneNameIsRefused) {
  Train("ab", 5);
  Start("x", kAnotherA);
  Ask("x");
  Wait(settings_.heartbeat_timeout / 4);
  EXPECT_THAT(Rules('x').dismissal(), Fails(kNameTaken, "live replica named 'a'"));
  Commit("ab");
  EXPECT_EQ(QuorumOf('a'), "aB");
}

TEST_F(Admission, ANameIsTakenOverAtOnceFromADeadPredecessor) {
  Train("ab", 5);
  Start("x", kAnotherA);
  Ask("x");
  Kill("a");
  Ask("b");
  EXPECT_EQ(QuorumOf('x'), "Ab");
}

TEST_F(Admission, AVanishedPredecessorIsWaitedOutAndThenRefused) {
  Train("ab", 5);
  Freeze("a");
  Start("x", kAnotherA);
  Ask("x");
  Wait(settings_.heartbeat_timeout / 2);
  EXPECT_THAT(Rules('x').waiting().reason, testing::HasSubstr("earlier replica of this name"));
  Wait(settings_.heartbeat_timeout / 2);
  Ask("b");
  EXPECT_EQ(QuorumOf('x'), "Ab");

  Thaw("a");
  Wait(settings_.heartbeat_timeout / 4);
  EXPECT_THAT(Rules('a').dismissal(), Fails(kNameTaken, "'a'"));
  EXPECT_EQ(QuorumOf('x'), "Ab");
}

TEST_F(Admission, ADuplicateDoesNotWinTheRaceToARestartedLighthouse) {
  Train("a", 5);
  StartLighthouse();
  Start("x", kAnotherA);
  Connect("a");
  EXPECT_THAT(Rules('x').dismissal(), Fails(kNameTaken, "'a'"));
  EXPECT_EQ(QuorumOf('a'), "a");
}

TEST_F(Admission, AJoinerWithOtherStateIsRefusedBeforeTheJobHearsOfIt) {
  Start("a", {.job = "job"}, {{{"w", "float32[4]"}}});
  Ask("a");
  Wait(settings_.heartbeat_timeout);
  const protocol::Hello far_ahead = {.job = "job",
                                     .standing = {.version = Version{.step = Step(99)}}};
  Start("x", far_ahead, {{{"w", "float32[5]"}}});
  Start("y", {.job = "job"}, {});
  Start("z", {.job = "job"}, {{{"w", "float32[4]"}, {"extra", ""}}});
  EXPECT_THAT(Rules('x').dismissal(),
              Fails(kRanksDisagree, "'w' is float32[5] here, and float32[4] on a"));
  EXPECT_THAT(Rules('y').dismissal(), Fails(kRanksDisagree, "a has 'w'"));
  EXPECT_THAT(Rules('z').dismissal(), Fails(kRanksDisagree, "'extra' is registered here"));
  Commit("a");
  ASSERT_EQ(QuorumOf('a'), "a");
  Ask("a");
  EXPECT_EQ(Rules('a').slot()->quorum->lost_step, 0);
}

TEST_F(Admission, JobsKnowNothingOfEachOther) {
  Train("ab", 5);
  Start("x", {.job = "other", .replica = {"a"}, .min_replicas = 2});
  Ask("x");
  EXPECT_EQ(lighthouse_->Status(now_).at(1).waiting, "only a is ready, and min_replicas is 2");
  Kill("x");
  Commit("ab");
  EXPECT_EQ(QuorumOf('a'), "aB");
}

TEST_F(Admission, BadHellosAreRefusedByCause) {
  Start("a", {.job = std::string(129, 'j')});
  Start("b", {.job = "line\nbreak"});
  Start("c", {.job = "job", .shard = 1, .shard_count = 2});
  Start("d", {.job = "job", .min_replicas = 0});
  EXPECT_THAT(Rules('a').dismissal(), Fails(kBadArgument, "the limit is 128"));
  EXPECT_THAT(Rules('b').dismissal(), Fails(kBadArgument, "'line\\nbreak' is not printable"));
  EXPECT_THAT(Rules('c').dismissal(), Fails(kBadArgument, "only shard 0"));
  EXPECT_THAT(Rules('d').dismissal(), Fails(kBadArgument, "min_replicas is 0"));
  EXPECT_TRUE(lighthouse_->Status(now_).empty());
}

TEST_F(Admission, ACallerThatSkipsHelloOrSaysNothingIsClosed) {
  const lighthouse::SessionId rude(1001);
  const lighthouse::SessionId silent(1002);
  lighthouse_->OnConnect(rude, now_);
  lighthouse_->OnConnect(silent, now_);
  EXPECT_THAT(lighthouse_->OnMessage(rude, protocol::Ready{}, now_).closures,
              testing::ElementsAre(rude));
  EXPECT_THAT(lighthouse_->OnTick(now_ + settings_.heartbeat_timeout).closures,
              testing::ElementsAre(silent));
}

}  // namespace
}  // namespace stayline::test
