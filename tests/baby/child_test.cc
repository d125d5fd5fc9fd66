// The life and death of a Baby group's children.

#include <fcntl.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "absl/strings/str_cat.h"

#include "base/fd.h"
#include "tests/support/census.h"
#include "tests/support/groups.h"
#include "tests/support/process.h"

namespace stayline::test {
namespace {

using testing::AnyOf;
using testing::HasSubstr;

pid_t ChildOf(ProcessGroup& group) { return dynamic_cast<ProcessGroupBaby&>(group).child_pid(); }

class Child : public testing::Test {
 protected:
  Child() { groups_.Configure(); }

  void ExpectWorking() const {
    groups_.Run([](ProcessGroup& group, int rank) {
      int value = rank + 1;
      ASSERT_OK(group.AllReduce(Buffer::Of(&value, 1)));
      EXPECT_EQ(value, 3);
    });
  }

  void ExpectRecovery() const {
    groups_.Configure();
    ExpectWorking();
  }

  pid_t SpareOfEither() const {
    Eventually("the spares", [] { return Census::Take().children == 4; });
    std::vector<pid_t> children = ChildrenOf(getpid());
    std::erase(children, ChildOf(groups_[0]));
    std::erase(children, ChildOf(groups_[1]));
    return children.front();
  }

  Groups groups_{2, Wiring::kSharedMemory, Base::kBaby};
};

TEST_F(Child, IsKilledByAbortEvenIfFrozen) {
  const Work work = groups_[0].Submit(Operation::Barrier());
  Freeze(ChildOf(groups_[0]));
  groups_[0].Abort("enough");
  EXPECT_THAT(work.Wait(), Fails(kAborted, "enough"));
  EXPECT_TRUE(HasEnded(ChildOf(groups_[0])));
  ExpectRecovery();
}

TEST_F(Child, ThatCrashesFailsAllPendingWork) {
  const Work collective = groups_[0].Submit(Operation::Barrier());
  const Work message = groups_[0].Submit(Operation::Recv({}, Rank(1)));
  const Work peer = groups_[1].Submit(Operation::Recv({}, Rank(0)));
  ASSERT_EQ(kill(ChildOf(groups_[0]), SIGKILL), 0);
  EXPECT_THAT(collective.Wait(), Fails(kPeerLost, "the group's child was killed by SIGKILL"));
  EXPECT_THAT(message.Wait(), Fails(kPeerLost, "the group's child was killed"));
  EXPECT_THAT(peer.Wait(), Fails(kPeerLost, "lost rank 0"));
  ExpectRecovery();
}

TEST_F(Child, ThatDiesIdleFailsTheGroup) {
  ASSERT_EQ(kill(ChildOf(groups_[0]), SIGKILL), 0);
  Eventually("the failure", [&] { return groups_[0].status().code() == kPeerLost; });
  ExpectRecovery();
}

// More commands than the ring holds, so Submit would block if it waited for room.
TEST_F(Child, ThatFreezesIsKilledAtTheDeadline) {
  Freeze(ChildOf(groups_[0]));
  std::vector<Work> works;
  for (int i = 0; i < 5000; ++i) {
    Operation barrier = Operation::Barrier();
    barrier.timeout = absl::Milliseconds(100);
    works.push_back(groups_[0].Submit(barrier));
  }
  for (const Work& work : works) {
    ASSERT_THAT(work.Wait(), Fails(kDeadline, "after 100ms: the group's child does not answer"));
  }
  EXPECT_TRUE(HasEnded(ChildOf(groups_[0])));
  EXPECT_THAT(groups_[1].Barrier(), Fails(kPeerLost, "lost rank 0"));
  ExpectRecovery();
}

TEST_F(Child, CatchesUpWithABacklog) {
  Freeze(ChildOf(groups_[0]));
  std::vector<int64_t> values(10'000, 1);
  std::vector<Work> works;
  for (size_t i = 0; i < values.size(); ++i) {
    works.push_back(
        groups_[i % 2 == 0 ? 0 : 1].Submit(Operation::AllReduce(Buffer::Of(&values[i], 1))));
  }
  ASSERT_EQ(kill(ChildOf(groups_[0]), SIGCONT), 0);
  for (const Work& work : works) ASSERT_OK(work.Wait());
  EXPECT_THAT(values, testing::Each(2));
}

TEST_F(Child, IsTheSpareIfThatIsAlive) {
  const pid_t spare = SpareOfEither();
  ExpectRecovery();
  EXPECT_THAT(spare, AnyOf(ChildOf(groups_[0]), ChildOf(groups_[1])));

  const pid_t doomed = SpareOfEither();
  ASSERT_EQ(kill(doomed, SIGKILL), 0);
  // A process is a zombie a moment before its other threads have gone.
  Eventually("the spare to die",
             [=] { return HasEnded(doomed) && Census::Take(doomed).threads == 1; });
  ExpectRecovery();
}

TEST_F(Child, ThatIsFrozenAsASpareTimesConfigureOut) {
  const auto lone = Must(ProcessGroupBaby::Create());
  groups_.ranks.clear();
  Freeze(ChildrenOf(getpid()).at(0));
  ConfigureOptions options = {"first", {lone->handle()}, absl::Milliseconds(10)};
  EXPECT_THAT(lone->Configure(options), Fails(kDeadline, "child does not answer"));
  EXPECT_OK(lone->Configure({"second", {lone->handle()}}));
}

TEST_F(Child, OutlivesTheThreadsThatMadeAndConfiguredIt) {
  std::thread([this] { groups_.ranks[0] = Must(ProcessGroupBaby::Create()); }).join();
  ExpectRecovery();
  ExpectWorking();
}

TEST_F(Child, LeavesSignalsAndDescriptorsToItsParent) {
  const TempFolder folder;
  const Fd stray(open((folder / "stray").c_str(), O_CREAT | O_RDWR, 0600));
  groups_.ranks[0] = Must(ProcessGroupBaby::Create());
  groups_.Configure();
  const pid_t child = ChildOf(groups_[0]);
  for (const auto& entry :
       std::filesystem::directory_iterator(absl::StrCat("/proc/", child, "/fd"))) {
    std::error_code closed;
    EXPECT_NE(std::filesystem::read_symlink(entry, closed), folder / "stray");
  }
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) ASSERT_EQ(kill(child, signal), 0);
  ExpectWorking();
}

TEST_F(Child, AThousandRebuildsLeaveNothingBehind) {
  ExpectWorking();
  SpareOfEither();
  const Census before = Census::Take();
  for (int i = 0; i < 1000 && !HasFailure(); ++i) {
    if (i % 10 == 0) groups_[i / 10 % 2].Abort("enough");
    ExpectRecovery();
  }
  ExpectNoMoreThan(before);
  for (const pid_t child : ChildrenOf(getpid())) EXPECT_NE(StateOf(child), 'Z');
  groups_.ranks.clear();
  EXPECT_EQ(Census::Take().children, 0);
  EXPECT_EQ(Census::Take().shared_mappings, 0);
}

TEST(Helper, ThatIsMissingOrWrongIsNamed) {
  EXPECT_THAT(ProcessGroupBaby::Create({}, {.program = "/no/such/helper"}),
              Fails(kBadArgument, "cannot start '/no/such/helper': No such file"));
  const auto group = Must(ProcessGroupBaby::Create({}, {.program = "false"}));
  EXPECT_THAT(group->Configure({"alone", {group->handle()}}),
              Fails(kPeerLost, "the group's child exited with status 1"));

  Process by_hand({"stayline-baby"});
  EXPECT_EQ(by_hand.Wait().code, 2);
  EXPECT_THAT(by_hand.output(), HasSubstr("not to be run by hand"));
  Process other_build({"stayline-baby", "1", "1"});
  EXPECT_EQ(other_build.Wait().code, 2);
  EXPECT_THAT(other_build.output(), HasSubstr("speaks version 1 of the protocol, not"));
}

}  // namespace
}  // namespace stayline::test
