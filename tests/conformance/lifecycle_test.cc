// Configure, Abort, Work and failures, over each wiring.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <random>
#include <thread>

#include "net/interface.h"
#include "net/listener.h"
#include "stayline/stayline.h"
#include "tests/conformance/team.h"
#include "tests/support/census.h"

namespace stayline::test {
namespace {

using testing::AnyOf;

class Lifecycle : public testing::TestWithParam<Grouping> {
 protected:
  Lifecycle() { groups_.Configure(); }

  void ExpectWorking() const {
    groups_.Run([&](ProcessGroup& group, int rank) {
      int value = rank + 1;
      ASSERT_OK(group.AllReduce(Buffer::Of(&value, 1)));
      EXPECT_EQ(value, group.size() * (group.size() + 1) / 2);
      EXPECT_EQ(group.rank(), rank);
      EXPECT_OK(group.status());
    });
  }

  const Base base_ = std::get<Base>(GetParam());
  const Wiring wiring_ = std::get<Wiring>(GetParam());
  Groups groups_{3, wiring_, base_};
};

INSTANTIATE_TEST_SUITE_P(, Lifecycle, AllGroupings(), NameOfGrouping);

TEST(Wiring, SharesMemoryUnlessToldNotTo) {
  for (const Wiring wiring : kWirings) {
    const Groups groups(3, wiring);
    groups.Configure();
    EXPECT_EQ(Census::Take().shared_mappings > 0, wiring != Wiring::kTcp);
  }
}

TEST_P(Lifecycle, RebuildsLeaveNothingBehind) {
  groups_.ranks.clear();
  const Census before = Census::Take();
  {
    const Groups groups(3, wiring_, base_);
    groups.Configure();
    const auto settled = [&] { return Census::Take().children == (base_ == Base::kBaby ? 6 : 0); };
    Eventually("the spares", settled);
    const Census first = Census::Take();
    for (int i = 0; i < 50; ++i) groups.Configure();
    ExpectNoMoreThan(first);
  }
  ExpectNoMoreThan(before);
}

TEST_P(Lifecycle, RebuildsUnderAnIdThatHasWorkedBefore) {
  const ConfigureOptions options = groups_.FreshOptions();
  for (int round = 0; round < 5; ++round) {
    groups_.Run([&](ProcessGroup& group, int /*rank*/) { ASSERT_OK(group.Configure(options)); });
    ExpectWorking();
  }
}

TEST_P(Lifecycle, RebuildsWithOtherMembersInAnotherOrder) {
  std::swap(groups_.ranks[0], groups_.ranks[2]);
  groups_.ranks.pop_back();
  groups_.Configure();
  ExpectWorking();
}

TEST_P(Lifecycle, AbortWakesEveryWaiterAndRunsNoCallbackItself) {
  std::promise<std::thread::id> called_on;
  std::promise<std::thread::id> released_on;
  Operation barrier = Operation::Barrier();
  barrier.keep_alive = std::shared_ptr<void>(
      nullptr, [&](void*) { released_on.set_value(std::this_thread::get_id()); });
  const Work running = groups_[0].Submit(Operation::Barrier());
  const Work queued = groups_[0].Submit(std::move(barrier));
  queued.OnDone([&](const absl::Status&) { called_on.set_value(std::this_thread::get_id()); });
  auto peer = std::async(std::launch::async, [&] { return groups_[1].Barrier(); });

  groups_[0].Abort("enough");
  groups_[0].Abort("again");
  EXPECT_THAT(running.Wait(), Fails(kAborted, "barrier #0 in group"));
  EXPECT_THAT(queued.Wait(), Fails(kAborted, "enough"));
  EXPECT_NE(called_on.get_future().get(), std::this_thread::get_id());
  EXPECT_NE(released_on.get_future().get(), std::this_thread::get_id());
  groups_[2].Abort("enough");
  EXPECT_THAT(peer.get(), Fails(kPeerLost, "lost rank"));
  groups_.Configure();
  ExpectWorking();
}

TEST_P(Lifecycle, AWaitThatTimesOutLeavesTheOperationRunning) {
  auto value = std::make_shared<int>(1);
  const std::weak_ptr<int> watch = value;
  Operation operation = Operation::AllReduce(Buffer::Of(value.get(), 1));
  operation.keep_alive = std::move(value);
  const Work work = groups_[0].Submit(std::move(operation));
  EXPECT_THAT(work.WaitFor(absl::Milliseconds(5)), Fails(kDeadline, "still running"));
  EXPECT_EQ(work.WaitUntil(absl::InfinitePast()).code(), kDeadline);
  EXPECT_FALSE(work.done());
  EXPECT_FALSE(watch.expired());

  InParallel(2, [&](int i) {
    int one = 1;
    ASSERT_OK(groups_[i + 1].AllReduce(Buffer::Of(&one, 1)));
    EXPECT_EQ(one, 3);
  });
  EXPECT_OK(work.Wait());
  EXPECT_TRUE(watch.expired());
  bool called = false;
  work.OnDone([&](const absl::Status& result) { called = result.ok(); });
  EXPECT_TRUE(called);
}

TEST_P(Lifecycle, ATimeoutNamesTheRanksThatNeverArrived) {
  Operation barrier = Operation::Barrier();
  barrier.timeout = absl::Milliseconds(10);
  EXPECT_THAT(groups_[1].Run(barrier), Fails(kDeadline, "10ms: rank 0 and rank 2 never arrived"));
  EXPECT_EQ(groups_[1].status().code(), kDeadline);
}

TEST_P(Lifecycle, ConfigureEndsAtItsTimeoutAnAbortOrACancel) {
  // It takes a running child to name the missing ranks, and only a new group is sure to have one.
  if (base_ == Base::kBaby) {
    groups_.ranks[0] = MakeGroup(base_, {.network = NetworkOf(wiring_, 0)});
    Eventually("the children to run", [] {
      return std::ranges::all_of(ChildrenOf(getpid()),
                                 [](pid_t child) { return Census::Take(child).threads > 1; });
    });
  }
  ConfigureOptions options = groups_.FreshOptions();
  options.names = {"a", "b", "c"};
  options.timeout = absl::Milliseconds(10);
  EXPECT_THAT(groups_[0].Configure(options),
              Fails(kDeadline, "rank 1 (b) and rank 2 (c) never arrived"));

  auto configuring =
      std::async(std::launch::async, [&] { return groups_[1].Configure(groups_.FreshOptions()); });
  Eventually("Configure to begin",
             [&] { return testing::Value(groups_[1].status(), Fails(kAborted, "being rebuilt")); });
  EXPECT_THAT(groups_[1].Barrier(), Fails(kAborted, "being rebuilt"));
  groups_[1].Abort("enough");
  EXPECT_THAT(configuring.get(), Fails(kAborted, "enough"));

  std::stop_source cancel;
  cancel.request_stop();
  options = groups_.FreshOptions();
  options.cancel = cancel.get_token();
  EXPECT_EQ(groups_[2].Configure(options).code(), kAborted);
  groups_.Configure();
  ExpectWorking();
}

TEST_P(Lifecycle, ConfigureChecksItsOptionsAndNamesADeadPeer) {
  const auto configure = [&](const std::function<void(ConfigureOptions&)>& change) {
    ConfigureOptions options = groups_.FreshOptions();
    change(options);
    return groups_[1].Configure(options);
  };
  EXPECT_THAT(configure([](auto& o) { o.id = ""; }), Fails(kBadArgument, "id is empty"));
  EXPECT_THAT(configure([](auto& o) { o.handles.resize(1); }), Fails(kBadArgument, "own handle"));
  EXPECT_THAT(configure([](auto& o) { o.handles[0] = o.handles[2]; }),
              Fails(kBadArgument, "twice"));
  EXPECT_THAT(configure([](auto& o) { o.handles[2] = "?"; }),
              Fails(kBadArgument, "rank 2: not a Stayline handle"));
  EXPECT_THAT(configure([&](auto&) { groups_.ranks[0].reset(); }),
              Fails(kPeerLost, "rank 0: 127.0.0.1:"));
}

// A dying process takes calls until the kernel has closed its listener.
TEST_P(Lifecycle, ConfigureNamesAPeerThatDiesWithoutAnswering) {
  net::Socket door = Must(net::Socket::Listen(Must(net::ChooseAddress({}))));
  const net::Contact dying = {.secret = "s",
                              .tcp = Must(net::SocketAddress::OfSocket(door.fd())).ToHostPort()};
  ConfigureOptions options = groups_.FreshOptions();
  options.handles[0] = dying.ToHandle();
  auto configuring = std::async(std::launch::async, [&] { return groups_[1].Configure(options); });
  const net::Waiter waiter = Must(net::Waiter::Create(kPatience, {}));
  ASSERT_OK(waiter.Wait(door.fd(), POLLIN));
  net::Greeting greeting = {};
  ASSERT_OK(Must(door.TryAccept()).Receive(MutableBytesOf(greeting), waiter));
  door = {};
  EXPECT_THAT(configuring.get(), Fails(kPeerLost, "rank 0: " + dying.tcp.ToString()));
}

TEST_P(Lifecycle, ARankThatComesAfterAnotherHasGivenUpIsToldSo) {
  ConfigureOptions options = groups_.FreshOptions();
  options.timeout = absl::Milliseconds(10);
  EXPECT_EQ(groups_[0].Configure(options).code(), kDeadline);
  options.timeout = kPatience;
  EXPECT_THAT(groups_[1].Configure(options),
              AnyOf(Fails(kPeerLost, "lost rank 0"), Fails(kDeadline, "timed out on rank 0")));
}

// The receiver's side may be halfway through lending the connection when the sender gives up.
TEST_P(Lifecycle, AReceiveFromARankThatAbortedItsFirstSendFails) {
  for (int round = 0; round < 20; ++round) {
    std::vector<int> values(1'000'000);
    const Work sent = groups_[0].Submit(Operation::Send(Buffer::Of(values), Rank(1)));
    absl::SleepFor(absl::Microseconds(20 * round));
    groups_[0].Abort("enough");
    sent.Wait().IgnoreError();
    EXPECT_THAT(groups_[1].Recv(Buffer::Of(values), Rank(0), 1), Fails(kPeerLost, "rank 0"));
    groups_.Configure();
  }
}

// Traffic one way and then the other moves the shared blocks from side to side.
TEST_P(Lifecycle, LopsidedTrafficKeepsFlowing) {
  groups_.Run([](ProcessGroup& group, int rank) {
    std::mt19937 random(1);
    for (uint8_t round = 1; round < 255; ++round) {
      const Rank root(static_cast<int>(random() % 3));
      std::vector<uint8_t> bytes(random() % (2U << (random() % 22)), rank == root ? round : 0);
      ASSERT_OK(round % 3 == 0 ? group.AllReduce(Buffer::Of(bytes))
                               : group.Broadcast(Buffer::Of(bytes), root));
      ASSERT_TRUE(bytes == std::vector<uint8_t>(bytes.size(), round));
    }
  });
}

// In turn, the aborts begin while a rank is missing, at some time, and after some operations.
TEST_P(Lifecycle, AbortIsSafeAtAnyMoment) {
  for (int round = 0; round < 60; ++round) {
    const ConfigureOptions options = groups_.FreshOptions();
    const bool in_configure = round % 3 == 0;
    const int operations_first = round % 3 == 2 ? round : 0;
    std::atomic<int> running = in_configure ? 2 : 3;
    std::atomic<int> operations = 0;
    const std::jthread saboteur([&] {
      absl::SleepFor(absl::Microseconds(round * round));
      for (int victim = round; running > 0; ++victim) {
        if (operations >= operations_first) groups_[victim % 3].Abort("sabotage");
        absl::SleepFor(absl::Microseconds(200));
      }
    });
    groups_.Run([&](ProcessGroup& group, int rank) {
      if (in_configure && rank == 2) return;
      absl::Status status = group.Configure(options);
      EXPECT_FALSE(in_configure && status.ok());
      for (size_t count = 1; status.ok(); count = (count * 37) % 300'007, ++operations) {
        std::vector<int> values(count, 1);
        status = count % 2 == 0 ? group.AllReduce(Buffer::Of(values))
                                : group.Submit(Operation::AllReduce(Buffer::Of(values))).Wait();
        EXPECT_TRUE(!status.ok() || values == std::vector<int>(count, 3));
      }
      EXPECT_THAT(status.code(), AnyOf(kAborted, kPeerLost)) << status;
      --running;
    });
    EXPECT_GE(operations, operations_first);
  }
  groups_.Configure();
  ExpectWorking();
}

TEST_P(Lifecycle, ErrorSwallowingKeepsTheFirstErrorUntilConfigure) {
  for (auto& group : groups_.ranks) group = ErrorSwallowingProcessGroup::Create(group);
  EXPECT_THAT(groups_[0].Broadcast({}, Rank(7)), Fails(kBadArgument, "no rank 7"));
  groups_[2].Abort("gone");
  EXPECT_OK(groups_[0].Barrier());
  const absl::Status first = groups_[0].status();
  EXPECT_THAT(first, Fails(kPeerLost, "rank 2"));
  int untouched = 5;
  EXPECT_OK(groups_[0].AllReduce(Buffer::Of(&untouched, 1)));
  EXPECT_EQ(untouched, 5);
  EXPECT_EQ(groups_[0].status(), first);
  groups_.Configure();
  ExpectWorking();
}

TEST(LoneGroup, GivesResultsAsIfAloneUntilAborted) {
  const std::vector<std::shared_ptr<ProcessGroup>> groups = {ProcessGroupDummy::Create(),
                                                             Must(ProcessGroupBaby::Create()),
                                                             Must(ProcessGroupWrapper::Create())};
  for (const auto& group : groups) {
    EXPECT_EQ(group->size(), 1);
    const int input = 4;
    int output = 0;
    EXPECT_OK(group->Run(
        Operation::AllReduce(Buffer::Of(&input, 1), Buffer::Of(&output, 1), ReduceOp::kAvg)));
    EXPECT_EQ(output, 4);
    group->Abort("enough");
    EXPECT_THAT(group->Barrier(), Fails(kAborted, "enough"));
    ASSERT_OK(group->Configure({.id = "alone", .handles = {group->handle()}}));
    EXPECT_OK(group->Barrier());
  }
}

}  // namespace
}  // namespace stayline::test
