// keep_steps, on Managers that are threads of one process.

#include <algorithm>
#include <array>
#include <set>

#include "lighthouse/quorum/fault_search.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Four replicas that have taken one step, and have opened the next.
class Keeping : public testing::Test {
 protected:
  void Begin(ManagerOptions options = {}, int opening = 4) {
    options.events_path = events_.path();
    options.keep_steps = true;
    for (int i = 0; i < 4; ++i) {
      samplers_[i] = Must(Sampler::Create(job_.Add(options), {.size = 20, .replica_batch = 2}));
    }
    job_.Run(Pass);
    job_.Run([this](Manager&, int i) { Open(i); }, opening);
  }

  void Open(int i) {
    steps_[i] = Must(job_[i].StartStep());
    shares_[i] = samplers_[i]->Share(steps_[i]).indices;
  }

  void On(const std::vector<int>& replicas, const std::function<void(Manager&, int)>& program) {
    InParallel(static_cast<int>(replicas.size()),
               [&](int i) { program(job_[replicas[i]], replicas[i]); });
  }

  // Replica i contributes 2 * 10^i to each of the two averages.
  void Contribute(int i, size_t which) {
    sums_[i][which] = 2 * std::array{1, 10, 100, 1000}[i];
    job_[i].Contribute(Buffer::Of(&sums_[i][which], 1), Buffer::Of(&means_[i][which], 1));
  }

  // Waits until these many have a quorum of that size for the step, which no training thread helps.
  void AwaitKept(int count) {
    Eventually("the survivors to connect", [&] {
      return std::ranges::count_if(events_.All(Event::Kind::kQuorum), [&](const Event& event) {
               return event.participants == count && !event.reason.empty();
             }) == count;
    });
  }

  void ExpectRetry(const std::vector<int>& replicas, const std::string& why) {
    On(replicas, [&](Manager& manager, int) {
      EXPECT_THAT(Must(manager.Commit()).reason.ToString(), testing::ContainsRegex(why));
      const StepInfo again = Must(manager.StartStep());
      EXPECT_EQ(again.number, 1);
      EXPECT_EQ(again.members.size(), replicas.size());
      EXPECT_OK(Must(manager.Commit()).reason);
    });
  }

  EventFile events_;
  std::array<std::array<double, 2>, 4> sums_ = {};
  std::array<std::array<double, 2>, 4> means_ = {};
  Job job_{0, {}, 4};
  std::array<std::unique_ptr<Sampler>, 4> samplers_;
  std::array<StepInfo, 4> steps_;
  std::array<std::vector<int64_t>, 4> shares_;
};

TEST_F(Keeping, SurvivorsReconnectWhileTheyComputeAndTheLostShareComesBack) {
  Begin();
  job_.Kill(0);
  AwaitKept(3);
  const std::set<int64_t> lost(shares_[0].begin(), shares_[0].end());
  On({1, 2, 3}, [&](Manager& manager, int i) {
    EXPECT_OK(manager.step_status());
    Contribute(i, 0);
    const StepInfo now = Must(manager.AwaitContributions());
    EXPECT_EQ(means_[i][0], 370);
    EXPECT_EQ(now.rank, i - 1);
    EXPECT_EQ(now.is_leader, i == 1);
    int root = i;
    EXPECT_OK(manager.Submit(Operation::Broadcast(Buffer::Of(&root, 1), Rank(0))).Wait());
    EXPECT_EQ(root, 1);
    EXPECT_THAT(
        Must(manager.Commit()).contributors,
        ElementsAre(Contribution{Rank(1), 2}, Contribution{Rank(2), 2}, Contribution{Rank(3), 2}));
    Open(i);
    EXPECT_EQ(steps_[i].number, 2);
    EXPECT_TRUE(steps_[i].membership_changed);
  });
  EXPECT_EQ(
      std::ranges::count_if(shares_, [&](auto& s) { return std::set(s.begin(), s.end()) == lost; }),
      2);
  EXPECT_THAT(events_.All(Event::Kind::kAbort), IsEmpty());
}

TEST_F(Keeping, AContributionThatHadSucceededIsDoneAgain) {
  Begin();
  job_.Run([this](Manager&, int i) {
    sums_[i][0] = 2 * std::array{1, 10, 100, 1000}[i];
    Operation first =
        Operation::AllReduce(Buffer::Of(sums_[i]).Slice(0, 1), Buffer::Of(means_[i]).Slice(0, 1));
    first.blocking = true;
    job_[i].Contribute(first);
  });
  ASSERT_EQ(means_[0][0], 2222);
  for (int i = 0; i < 3; ++i) Contribute(i, 1);
  job_.Kill(3);
  On({0, 1, 2}, [&](Manager& manager, int i) {
    EXPECT_EQ(Must(manager.Commit()).samples, 6);
    EXPECT_THAT(means_[i], ElementsAre(222, 37));
  });
}

TEST_F(Keeping, AMemberThatHadNotBegunTakesTheSameAssignment) {
  Begin({}, 2);
  job_.Kill(3);
  job_.lighthouse().AwaitWaiting("0");
  Open(2);
  EXPECT_EQ(steps_[2].quorum, steps_[0].quorum);
  On({0, 1, 2}, [&](Manager& manager, int i) {
    Contribute(i, 0);
    EXPECT_EQ(Must(manager.Commit()).samples, 6);
    EXPECT_EQ(means_[i][0], 37);
  });
}

TEST_F(Keeping, AStepSurvivesTwoDeathsAndAJoinerWaitsForItsEnd) {
  Begin();
  job_.Kill(1);
  AwaitKept(3);
  Manager& joiner = job_.Add({.keep_steps = true});
  const auto sampler = Must(Sampler::Create(joiner, {.size = 20, .replica_batch = 2}));
  On({0, 3, 4}, [&](Manager& manager, int i) {
    if (i == 0) {
      job_.lighthouse().AwaitWaiting("4");
      job_.Kill(2);
    }
    if (i < 4) {
      Contribute(i, 0);
      EXPECT_EQ(Must(manager.Commit()).samples, 4);
      EXPECT_EQ(means_[i][0], 500.5);
    }
    const StepInfo next = Must(manager.StartStep());
    EXPECT_EQ(next.number, 2);
    EXPECT_EQ(next.members.size(), 3);
    EXPECT_OK(Must(manager.Commit()).reason);
  });
}

TEST_F(Keeping, AVetoStillFailsTheStepAndIsNamed) {
  Begin();
  for (int i = 0; i < 3; ++i) Contribute(i, 0);
  job_[3].ReportError(absl::InternalError("bad batch"));
  ExpectRetry({0, 1, 2, 3}, "vetoed by 3|bad batch");
}

TEST_F(Keeping, AMemberThatVetoesAndHangsIsTimedOutAlsoWhileOthersHeal) {
  Job job(2, {.timeout = absl::Seconds(1), .keep_steps = true});
  job.Run([](Manager& manager, int) { ASSERT_OK(manager.StartStep()); });
  job[1].ReportError(absl::InternalError("bad batch"));
  job[0].Contribute(Buffer::Of(sums_[0]), Buffer::Of(means_[0]));
  EXPECT_THAT(Must(job[0].Commit()).reason.ToString(), testing::HasSubstr("timed out"));
}

TEST_F(Keeping, AVetoAfterTheLossFailsTheStep) {
  Begin();
  job_.Kill(0);
  AwaitKept(3);
  job_[3].ReportError(absl::InternalError("bad batch"));
  for (int i = 1; i < 4; ++i) Contribute(i, 0);
  ExpectRetry({1, 2, 3}, "vetoed by 3|bad batch");
}

TEST_F(Keeping, OnceOneMemberMayHaveReadAResultNoneKeepsTheStep) {
  Begin();
  job_[1].Submit(Operation::Barrier());
  job_.Kill(0);
  job_.lighthouse().AwaitWaiting("2");
  job_.lighthouse().AwaitWaiting("3");
  On({1, 2, 3}, [](Manager& manager, int i) {
    EXPECT_THAT(Must(manager.Commit()).reason.ToString(),
                testing::ContainsRegex(i == 1 ? "." : "not kept: the step is over on 1"));
    Pass(manager);
  });
}

TEST_F(Keeping, AnOperationOnTheOldRanksFailsTheStepAndNotTheProgram) {
  Begin();
  job_.Kill(0);
  AwaitKept(3);
  std::array<std::array<int, 5>, 4> room = {};
  for (int i = 1; i < 4; ++i) {
    job_[i].Submit(
        Operation::AllGather(Buffer::Of(room[i]).Slice(0, 1), Buffer::Of(room[i]).Slice(1, 4)));
  }
  ExpectRetry({1, 2, 3}, "all_gather comes before the contributions");
}

TEST_F(Keeping, TooFewSurvivorsDoNotKeepIt) {
  Begin({.min_replicas = 4});
  job_.Kill(0);
  On({1, 2, 3}, [](Manager& manager, int) {
    EXPECT_THAT(manager.AwaitContributions().status().ToString(),
                testing::HasSubstr("fewer than min_replicas"));
    EXPECT_FALSE(Must(manager.Commit()).committed);
  });
}

TEST_F(Keeping, AProgramMayFinishOrEndInTheMiddleOfIt) {
  Begin({}, 3);
  job_.Kill(0);
  // Both wait for replica 3, which is between steps.
  job_.lighthouse().AwaitWaiting("1");
  job_.lighthouse().AwaitWaiting("2");
  job_.Kill(1);
  On({2, 3}, [](Manager& manager, int) { EXPECT_OK(manager.Finish()); });
}

// Samples that are handed back may be what kills, and only a retry can find that out.
TEST(KeepingSteps, EndsAfterADeathInEachOfThreeUnlessTheyWereMadeUp) {
  for (const bool makes_up : {false, true}) {
    lighthouse::FaultSearch search;
    for (int step = 0; step < 3; ++step) {
      EXPECT_TRUE(search.MayKeep(Step(step)));
      const protocol::Quorum quorum = {
          .version = {Step(step), {1, 1}},
          .members = {{{"a"}, {}, true, true}, {{"b"}, {}, true, true}}};
      search.OnQuorum(std::make_shared<protocol::Quorum>(quorum));
      search.OnDeath({"b"});
      search.Conclude(quorum, {.assigns_samples = true, .makes_up = makes_up});
    }
    EXPECT_EQ(search.MayKeep(Step(3)), makes_up);
    EXPECT_TRUE(search.MayKeep(Step(4)));
  }
}

TEST(KeepingSteps, GoesOnThroughAnyDeathsUntilAStepThatIsMadeUpHasBeenRetried) {
  const protocol::Quorum plain = {.version = {Step(0), {1, 1}},
                                  .members = {{{"a"}, {}, true, true}, {{"b"}, {}, true, true}}};
  protocol::Quorum kept = plain;
  kept.intent.assigned_by = QuorumId{1, 1};
  const lighthouse::FaultSearch::Program program = {.assigns_samples = true, .makes_up = true};
  lighthouse::FaultSearch search;
  for (int deaths = 0; deaths < 5; ++deaths) {
    search.OnQuorum(std::make_shared<protocol::Quorum>(deaths == 0 ? plain : kept));
    search.OnDeath({"b"});
    EXPECT_TRUE(search.MayKeep(Step(0)));
    EXPECT_FALSE(search.Conclude(kept, program).has_value());
  }
  search.OnQuorum(std::make_shared<protocol::Quorum>(kept));
  search.Conclude(plain, program);

  search.OnQuorum(std::make_shared<protocol::Quorum>(plain));
  search.OnDeath({"b"});
  EXPECT_FALSE(search.MayKeep(Step(0)));
  EXPECT_THAT(search.Conclude(plain, program).value().text, testing::HasSubstr("keeps failing"));
}

TEST_F(Keeping, AContributionInPlaceIsRefused) {
  Begin();
  job_.Run([this](Manager& manager, int i) {
    manager.Contribute(Buffer::Of(sums_[i]), Buffer::Of(sums_[i]));
    EXPECT_THAT(manager.Commit().status(), Fails(kBadArgument, "must not be its input"));
  });
}

}  // namespace
}  // namespace stayline::test
