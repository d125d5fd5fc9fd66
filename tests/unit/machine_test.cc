// The order of a ReplicaMachine's actions, where it matters. The simulator has all the rest.

#include <deque>

#include "protocol/replica_machine.h"
#include "tests/support/matchers.h"

namespace stayline::protocol {
namespace {

using test::Fails;

class Machine : public testing::Test {
 protected:
  void Tell(Report report) { Add(machine_.OnReport(std::move(report), now_)); }

  void Hear(const Downward& message) {
    machine_.OnMessage(message, now_.steady);
    Add(machine_.OnWake(now_));
  }

  // Passes over the actions before the next of this kind.
  template <typename Kind>
  std::optional<Kind> Next() {
    for (std::optional<Kind> found; !actions_.empty();) {
      const auto take = [&]<typename Other>(const Other& action) {
        if constexpr (std::is_same_v<Kind, Other>) found = action;
      };
      std::visit([&](const auto& some) { std::visit(take, some); }, actions_.front());
      actions_.pop_front();
      if (found.has_value()) return found;
    }
    return std::nullopt;
  }

  // Returns the request for a quorum.
  Ready Ask(call::Introduce introduction = {}) {
    machine_.OnConnected();
    Hear(Welcome{absl::Seconds(1)});
    introduction.shards = {Handles()};
    Tell(introduction);
    Tell(call::Start{});
    actions_.clear();
    return std::get<Ready>(machine_.TakeEffects().messages.back());
  }

  void Pass(absl::Duration time) {
    now_.steady += time;
    Add(machine_.OnWake(now_));
  }

  static Offer OfferAlone(const Ready& ready) {
    const Quorum quorum = {
        .id = {1, 1}, .version = *ready.version, .members = {{{"a"}, {Handles()}, true, true}}};
    return {ready.sequence, std::make_shared<Quorum>(quorum)};
  }

  void CommitOneStepAlone(uint32_t store = 0) {
    Hear(OfferAlone(Ask({.folders = {Folder::kJob, Folder::kRun}, .store = store})));
    Tell(result::Checkpoints{});
    Tell(result::Done{});
    ASSERT_TRUE(Next<action::Return>()->step.has_value());
    CommitAlone();
  }

  // The lighthouse says that the next step is to be saved before it is taken.
  void StartAtRisk() {
    Quorum next = *machine_.rules().slot()->quorum;
    next.id = {2, 2};
    next.version = *machine_.rules().version();
    next.save_step = next.version.step;
    Hear(Revoked{{1, 1}, "a member is lost"});
    Tell(call::Start{});
    const Ready ready = std::get<Ready>(machine_.TakeEffects().messages.back());
    Hear(Offer{ready.sequence, std::make_shared<Quorum>(next)});
    Tell(result::Done{});
  }

  void CommitAlone() {
    Tell(call::Commit{});
    Tell(result::Ballots{.ballots = {Next<action::ExchangeBallots>()->ballot}});
    ASSERT_TRUE(Next<action::Return>()->outcome.committed);
  }

  Now now_;
  ReplicaMachine machine_{
      {.identity = {.replica = {"a"}, .standing = {.version = Version()}, .auto_saves = true},
       .timeout = absl::Seconds(10)},
      [] { return 7; }};

 private:
  void Add(const std::vector<Action>& more) {
    actions_.insert(actions_.end(), more.begin(), more.end());
  }

  std::deque<Action> actions_;
};

TEST_F(Machine, StillAwaitsReplicaZeroAfterAProgramHasFoundNoFileOfItsOwn) {
  Tell(call::SetInitialStep{Step(0)});
  EXPECT_TRUE(Ask({.awaits_first_replica = true}).awaits_first);
}

TEST_F(Machine, DoesNotAwaitReplicaZeroWithStepsOfItsOwn) {
  Tell(call::SetInitialStep{Step(5)});
  EXPECT_FALSE(Ask({.awaits_first_replica = true}).awaits_first);
}

TEST_F(Machine, BacksOffOnceForAFailureAndNotAgainAfterATimeout) {
  Ready ready = Ask();
  const auto asks = [&] {
    const std::vector<Upward> sent = machine_.TakeEffects().messages;
    const Ready* last = sent.empty() ? nullptr : std::get_if<Ready>(&sent.back());
    if (last != nullptr) ready = *last;
    return last != nullptr;
  };
  for (int failures = 1; failures <= 4; ++failures) {
    Hear(OfferAlone(ready));
    Tell(result::Checkpoints{});
    Tell(result::Done{absl::UnavailableError("a peer is lost")});
    ASSERT_EQ(asks(), failures < 4);
  }
  Pass(absl::Milliseconds(2));
  ASSERT_TRUE(asks());
  Pass(absl::Seconds(10));
  EXPECT_THAT(Next<action::Return>()->status, Fails(kDeadline, "did not gather in time"));
  Tell(call::Start{});
  EXPECT_TRUE(asks());
}

TEST_F(Machine, AHalfHealedReplicaLooksForACheckpointOnlyOnceNobodyCanHealIt) {
  const Ready first = Ask({.folders = {Folder::kJob}});
  const Quorum quorum = {
      .id = {1, 1},
      .version = {Step(9), {1, 1}},
      .members = {{{"a"}, {Handles()}, false, false}, {{"b"}, {Handles()}, true, true}},
      .leader = Rank(1)};
  Hear(Offer{first.sequence, std::make_shared<Quorum>(quorum)});
  Tell(result::Checkpoints{});
  // Connecting, opening the peers, and checking the layout.
  for (int i = 0; i < 3; ++i) Tell(result::Done{});
  ASSERT_EQ(machine_.rules().version(), std::nullopt);
  ASSERT_TRUE(Next<action::ListCheckpoints>().has_value());

  Tell(result::Done{absl::UnavailableError("the source is lost")});
  EXPECT_FALSE(Next<action::ListCheckpoints>().has_value());
  EXPECT_TRUE(std::get<Ready>(machine_.TakeEffects().messages.back()).may_resume);
  machine_.OnConnected();  // To a new lighthouse.
  const Ready second = std::get<Ready>(machine_.TakeEffects().messages.back());
  EXPECT_TRUE(second.may_resume);

  Hear(Declined{second.sequence, "nobody is there to heal from"});
  ASSERT_TRUE(Next<action::ListCheckpoints>().has_value());
  Tell(result::Checkpoints{});
  EXPECT_FALSE(std::get<Ready>(machine_.TakeEffects().messages.back()).may_resume);
}

TEST_F(Machine, TheLastHolderTriesTheNextFolderAndLeavesOnlyOnceItHasSaved) {
  CommitOneStepAlone();
  Tell(call::Abandon{absl::InternalError("a bug"), call::Abandon::Whole::kYes});
  Hear(Save{});
  for (const Folder folder : {Folder::kJob, Folder::kRun}) {
    EXPECT_EQ(Next<action::BeginSnapshot>()->to_folder, folder);
    Tell(result::Snapshot{.begun = true});
    EXPECT_EQ(Next<action::AwaitSnapshot>()->patience, absl::Minutes(1)) << "a disk may hang";
    Tell(result::Digest{});
    ASSERT_TRUE(Next<action::PublishDraft>().has_value());
    if (folder == Folder::kJob)
      Tell(result::Write{absl::ResourceExhaustedError("the disk is full")});
  }
  for (int stage = 0; stage < 4; ++stage) {
    EXPECT_OK(machine_.rules().dismissal());
    Tell(result::Write{.stage = WriteStage::kOver});
  }
  EXPECT_THAT(machine_.rules().dismissal(), Fails(absl::StatusCode::kInternal, "a bug"));
}

TEST_F(Machine, AStateAtRiskWaitsForTheLaunchersCopyAndNotForTheDisk) {
  CommitOneStepAlone(/*store=*/1);
  StartAtRisk();
  const action::BeginSnapshot snapshot = Next<action::BeginSnapshot>().value();
  EXPECT_TRUE(snapshot.to_memory);
  EXPECT_EQ(snapshot.to_folder, Folder::kJob);
  Tell(result::Snapshot{.begun = true, .in_memory = true});
  Tell(result::Digest{});
  ASSERT_TRUE(Next<action::KeepSnapshot>().has_value());
  EXPECT_TRUE(Next<action::Return>()->step.has_value());
}

TEST_F(Machine, WithNoLauncherItWaitsForTheDiskUntilThatStalls) {
  CommitOneStepAlone();
  StartAtRisk();
  Tell(result::Snapshot{.begun = true});
  Tell(result::Digest{});
  EXPECT_EQ(Next<action::AwaitWrite>()->patience, Writing::kStalledAfter);
  Tell(result::Write{.idle = Writing::kStalledAfter});
  ASSERT_TRUE(Next<action::Return>()->step.has_value());
  CommitAlone();

  // It is given up in the end, and the run's folder gets the next.
  Tell(call::Start{});
  EXPECT_EQ(Next<action::AwaitWrite>()->longest, absl::ZeroDuration());
  Tell(result::Write{.idle = absl::Minutes(1)});
  ASSERT_TRUE(Next<action::EndWrite>().has_value());
  EXPECT_EQ(Next<action::BeginSnapshot>()->to_folder, Folder::kRun);
}

TEST_F(Machine, SavesNothingInTheMiddleOfAnUpdate) {
  CommitOneStepAlone();
  Tell(call::Abandon{absl::InternalError("a bug")});
  Hear(Save{});
  EXPECT_FALSE(Next<action::BeginSnapshot>().has_value());
  EXPECT_FALSE(machine_.rules().dismissal().ok());
}

}  // namespace
}  // namespace stayline::protocol
