// The rules for connections that have not proved the token, with a clock of the test's own.

#include "lighthouse/server/caller_queue.h"

#include <string>
#include <vector>

#include "gmock/gmock.h"

namespace stayline::lighthouse {
namespace {

class CallerQueueTest : public testing::Test {
 protected:
  using Id = CallerQueue::Id;

  Id AddSilent(const std::string& address) {
    queue_.Add(++last_, address, now_);
    return last_;
  }
  Id AddReady(const std::string& address) {
    queue_.MarkReady(AddSilent(address));
    return last_;
  }
  std::vector<Id> StartAll() {
    std::vector<Id> started;
    while (const auto id = queue_.StartNext(now_)) started.push_back(*id);
    return started;
  }

  CallerQueue queue_{{.waiting = 8, .started = 4, .burst = 2, .interval = absl::Milliseconds(10)}};
  absl::Time now_ = absl::UnixEpoch();
  Id last_ = 0;
};

TEST_F(CallerQueueTest, TheAddressThatHasMostLosesItsOldest) {
  AddSilent("replica");
  for (int i = 0; i < 9; ++i) AddSilent("stranger");
  EXPECT_THAT(queue_.TakeEvicted(now_), testing::ElementsAre(2, 3));
}

TEST_F(CallerQueueTest, IdleConnectionsDoNotHoldUpOneThatHasSpoken) {
  const Id replica = AddReady("host");
  for (int i = 0; i < 100; ++i) AddSilent("host");
  EXPECT_THAT(StartAll(), testing::ElementsAre(replica));
}

TEST_F(CallerQueueTest, OnlyThoseThatFailArePaced) {
  for (int i = 0; i < 1000; ++i) {
    const Id id = AddReady("host");
    ASSERT_EQ(queue_.StartNext(now_), id);
    queue_.Admit(id);
  }
  for (int i = 0; i < 5; ++i) AddReady("host");
  const std::vector<Id> burst = StartAll();
  EXPECT_EQ(burst.size(), 2);
  for (const Id id : burst) queue_.Remove(id);
  EXPECT_THAT(StartAll(), testing::IsEmpty());
  now_ = queue_.NextDeadline(now_);
  EXPECT_EQ(StartAll().size(), 1);
}

TEST_F(CallerQueueTest, ReplicasKeepTheirTurnWhileTheyAreAdmitted) {
  for (int i = 0; i < 5; ++i) AddReady("stranger");
  StartAll();
  const std::vector<Id> replicas = {AddReady("host"), AddReady("host"), AddReady("host")};
  now_ += absl::Milliseconds(20);
  ASSERT_THAT(StartAll(), testing::Contains(replicas[0]));
  for (int i = 1; i < 3; ++i) {
    queue_.Admit(replicas[i - 1]);
    EXPECT_THAT(StartAll(), testing::ElementsAre(replicas[i]));
  }
}

TEST_F(CallerQueueTest, AHandshakeMakesRoomForAnotherAddressAtOnceAndForItsOwnLater) {
  for (int i = 0; i < 5; ++i) {
    AddReady("stranger");
    now_ += absl::Milliseconds(10);
    EXPECT_EQ(StartAll().size(), i < 4 ? 1 : 0);
  }
  now_ += absl::Seconds(1);
  EXPECT_THAT(StartAll(), testing::ElementsAre(5));
  EXPECT_THAT(queue_.TakeEvicted(now_), testing::ElementsAre(1));
  for (Id id = 2; id <= 4; ++id) {
    queue_.Remove(id);
    AddReady("stranger");
    now_ += absl::Milliseconds(10);
    StartAll();
  }
  AddReady("stranger");
  const Id replica = AddReady("host");
  now_ += absl::Milliseconds(20);
  EXPECT_THAT(StartAll(), testing::Contains(replica));
}

TEST_F(CallerQueueTest, EachIsEvictedAtTheEndOfItsTime) {
  AddSilent("a");
  AddReady("b");
  StartAll();
  now_ = queue_.NextDeadline(now_);
  EXPECT_THAT(queue_.TakeEvicted(now_ - absl::Milliseconds(1)), testing::IsEmpty());
  EXPECT_THAT(queue_.TakeEvicted(now_), testing::ElementsAre(1, 2));
  EXPECT_EQ(queue_.NextDeadline(now_), absl::InfiniteFuture());
}

}  // namespace
}  // namespace stayline::lighthouse
