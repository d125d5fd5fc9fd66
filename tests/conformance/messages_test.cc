// What is particular to sends and receives.

#include <numeric>
#include <set>
#include <thread>

#include "tests/conformance/team.h"

namespace stayline::test {
namespace {

// More than any channel or socket holds.
constexpr size_t kHuge = 4'000'000;

class Messages : public testing::TestWithParam<Grouping> {
 protected:
  void Run(int size, const std::function<void(ProcessGroup&, int)>& program) const {
    const Groups groups(size, std::get<Wiring>(GetParam()), std::get<Base>(GetParam()));
    groups.Configure();
    groups.Run(program);
  }
};

INSTANTIATE_TEST_SUITE_P(, Messages, AllGroupings(), NameOfGrouping);

std::vector<int> Counting(int first, size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST_P(Messages, EveryRankMaySendFirstAndBlock) {
  for (const int size : {2, 3}) {
    Run(size, [size](ProcessGroup& group, int rank) {
      const int previous = (rank + size - 1) % size;
      std::vector<int> values = Counting(rank, kHuge);
      ASSERT_OK(group.Send(Buffer::Of(values), Rank((rank + 1) % size)));
      ASSERT_OK(group.Recv(Buffer::Of(values), Rank(previous)));
      EXPECT_TRUE(values == Counting(previous, kHuge));
    });
  }
}

TEST_P(Messages, MayComeFromAnyRank) {
  const bool baby = std::get<Base>(GetParam()) == Base::kBaby;
  Run(3, [baby](ProcessGroup& group, int rank) {
    std::vector<int> values = Counting(rank, kHuge);
    Rank sender;
    if (baby) {
      EXPECT_EQ(group.Run(Operation::RecvFromAny(Buffer::Of(values), &sender)).code(),
                kUnsupported);
      return;
    }
    if (rank > 0) {
      for (const int64_t tag : {1, 2, 2}) ASSERT_OK(group.Send(Buffer::Of(values), Rank(0), tag));
      return;
    }
    // A receive that names its sender comes first, and those of the other tag wait their turn.
    std::vector<int> named(kHuge);
    const Work from_two = group.Submit(Operation::Recv(Buffer::Of(named), Rank(2), 2));
    std::multiset<int> senders;
    for (const int64_t tag : {2, 2, 2, 1, 1}) {
      ASSERT_OK(group.Run(Operation::RecvFromAny(Buffer::Of(values), &sender, tag)));
      EXPECT_TRUE(values == Counting(sender.value(), kHuge));
      senders.insert(sender.value());
    }
    ASSERT_OK(from_two.Wait());
    EXPECT_TRUE(named == Counting(2, kHuge));
    EXPECT_EQ(senders, (std::multiset{1, 1, 1, 2, 2}));

    Operation in_vain = Operation::RecvFromAny(Buffer::Of(values), &sender);
    in_vain.timeout = absl::Milliseconds(10);
    EXPECT_EQ(group.Run(in_vain).code(), kDeadline);
  });
}

TEST_P(Messages, MatchByTagAndThenInOrder) {
  Run(2, [](ProcessGroup& group, int rank) {
    struct Message {
      int64_t tag;
      size_t count;
    };
    const std::vector<Message> messages = {{1, kHuge}, {-2, 0}, {1, 5}, {3, kHuge}, {1, 5}};
    for (const int index : rank == 0 ? std::vector{0, 1, 2, 3, 4} : std::vector{3, 0, 2, 4, 1}) {
      const auto [tag, count] = messages[index];
      std::vector<int> values = Counting(rank == 0 ? index : -1, count);
      ASSERT_OK(rank == 0 ? group.Send(Buffer::Of(values), Rank(1), tag)
                          : group.Recv(Buffer::Of(values), Rank(0), tag));
      EXPECT_TRUE(values == Counting(index, count)) << index;
    }
  });
}

TEST_P(Messages, AndCollectivesDoNotHoldEachOtherUp) {
  Run(2, [](ProcessGroup& group, int rank) {
    std::vector<int> sum(kHuge, 1);
    std::vector<int> message = Counting(rank, kHuge);
    if (rank == 0) {
      const Work reducing = group.Submit(Operation::AllReduce(Buffer::Of(sum)));
      ASSERT_OK(group.Send(Buffer::Of(message), Rank(1)));
      ASSERT_OK(reducing.Wait());
    } else {
      ASSERT_OK(group.Recv(Buffer::Of(message), Rank(0)));
      ASSERT_OK(group.AllReduce(Buffer::Of(sum)));
    }
    EXPECT_TRUE(message == Counting(0, kHuge));
    EXPECT_EQ(std::ranges::count(sum, 2), kHuge);
  });
}

TEST_P(Messages, OfAnotherShapeAreRefusedByTheReceiver) {
  Run(2, [](ProcessGroup& group, int rank) {
    std::vector<int> values(3 + rank, rank);
    if (rank == 0) {
      EXPECT_OK(group.Send(Buffer::Of(values), Rank(1), 9));
      EXPECT_EQ(group.Barrier().code(), kPeerLost);
      return;
    }
    EXPECT_THAT(
        group.Recv(Buffer::Of(values), Rank(0), 9),
        Fails(kRanksDisagree, "tag 9: the sender has int32[3] and the receiver has int32[4]"));
    EXPECT_THAT(values, testing::Each(1));
  });
}

// The receiver stops reading with its window full, so TCP never resets the connection.
TEST_P(Messages, AHeldBackSenderNoticesThatItsReceiverHasFailed) {
  Run(2, [](ProcessGroup& group, int rank) {
    std::vector<int> values(rank == 0 ? 8 * kHuge : 0);
    if (rank == 0) {
      EXPECT_THAT(group.Send(Buffer::Of(values), Rank(1)), Fails(kPeerLost, "lost rank 1"));
      return;
    }
    Operation barrier = Operation::Barrier();
    barrier.timeout = absl::Milliseconds(300);
    EXPECT_EQ(group.Run(barrier).code(), kDeadline);
  });
}

// A send of so many ends before its receive has begun. Over TCP, most of them are then still in the
// sender's kernel.
constexpr size_t kBuffered = 100'000;

// Rank 0 closes with a message unread, upon which TCP would reset the connection. Its wait for the
// receiver runs out.
TEST_P(Messages, ArriveAfterTheirSenderHasClosed) {
  Groups groups(2, std::get<Wiring>(GetParam()), std::get<Base>(GetParam()),
                {.abort_timeout = absl::Milliseconds(200)});
  groups.Configure();
  std::vector<int> values = Counting(0, kBuffered);
  ASSERT_OK(groups[0].Send(Buffer::Of(values), Rank(1)));
  ASSERT_OK(groups[1].Send(Buffer::Of(values.data(), 1), Rank(0)));
  groups.ranks[0].reset();

  std::ranges::fill(values, -1);
  ASSERT_OK(groups[1].Recv(Buffer::Of(values), Rank(0)));
  EXPECT_TRUE(values == Counting(0, kBuffered));
  EXPECT_THAT(groups[1].Recv({}, Rank(0)), Fails(kPeerLost, "lost rank 0"));
}

// TCP would reset the connection when something comes for a rank that has closed.
TEST_P(Messages, ArriveThoughTheReceiverSendsToARankThatIsClosing) {
  Groups groups(2, std::get<Wiring>(GetParam()), std::get<Base>(GetParam()),
                {.abort_timeout = kPatience});
  groups.Configure();
  std::vector<int> values = Counting(0, kBuffered);
  ASSERT_OK(groups[0].Send(Buffer::Of(values), Rank(1)));
  const Work unmatched = groups[0].Submit(Operation::Recv({}, Rank(1), 7));
  const std::jthread closing([&] { groups.ranks[0].reset(); });
  ASSERT_EQ(unmatched.Wait().code(), kAborted);

  ASSERT_OK(groups[1].Send(Buffer::Of(values.data(), 1), Rank(0)));
  std::ranges::fill(values, -1);
  ASSERT_OK(groups[1].Recv(Buffer::Of(values), Rank(0)));
  EXPECT_TRUE(values == Counting(0, kBuffered));
}

// A wait for the receiver would never end.
TEST_P(Messages, DoNotHoldUpARankThatHasAborted) {
  Groups groups(2, std::get<Wiring>(GetParam()), std::get<Base>(GetParam()),
                {.abort_timeout = absl::Hours(1)});
  groups.Configure();
  std::vector<int> values = Counting(0, kBuffered);
  ASSERT_OK(groups[0].Send(Buffer::Of(values), Rank(1)));
  groups[0].Abort("the test says so");
  groups.ranks[0].reset();
  EXPECT_THAT(groups[1].Barrier(), Fails(kPeerLost, "lost rank 0"));
}

TEST_P(Messages, ThatNeverComeTimeOut) {
  Run(2, [](ProcessGroup& group, int rank) {
    if (rank == 0) return;
    Operation receive = Operation::Recv({}, Rank(0), 4);
    receive.timeout = absl::Milliseconds(10);
    EXPECT_THAT(group.Run(receive), Fails(kDeadline, "rank 0 never arrived for tag 4"));
    EXPECT_EQ(group.Send({}, Rank(0)).code(), kDeadline);
  });
}

}  // namespace
}  // namespace stayline::test
