// Making up a lost share, on Managers that are threads of one process.

#include <array>
#include <latch>
#include <numeric>

#include "tests/support/event_file.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int kBuckets = 5;

// Four replicas with 24 samples in a step, and a gradient of five buckets of one number each. Their
// sums lie two places further on than their averages, as in the Python package.
class MakingUp : public testing::Test {
 protected:
  struct Replica {
    double& sum(int bucket) { return memory[bucket + 2]; }

    std::unique_ptr<Sampler> sampler;
    std::array<double, kBuckets + 2> memory = {};
    std::vector<std::vector<int64_t>> batches;
    size_t finished = 0;
  };

  // They have committed step 0, and opened step 1, of samples 24 to 47.
  void Begin(int count = 4, int64_t micro_batch = 0, ManagerOptions options = {}) {
    options.events_path = events_.path();
    job_.emplace(0, ManagerOptions(), count);
    for (int i = 0; i < count; ++i) {
      replicas_[i].sampler = Must(
          Sampler::Create(job_->Add(options), {.size = 96, .global_batch = 24, .shuffle = false}));
      replicas_[i].sampler->LimitBatches({.most = micro_batch});
      (*job_)[i].SetLossPolicy(LossPolicy::kMakeUp);
    }
    job_->Run([this](Manager& manager, int i) {
      replicas_[i].sampler->Share(Must(manager.StartStep()));
      ASSERT_OK(Must(manager.Commit()).reason);
      Compute(i, replicas_[i].sampler->Share(Must(manager.StartStep())));
    });
  }

  void Compute(int i, const SampleShare& share) {
    Replica& replica = replicas_[i];
    replica.finished = share.finished;
    auto next = share.indices.begin();
    for (const int64_t size : share.batches) {
      replica.batches.emplace_back(next, next + size);
      next += size;
    }
    const auto total = static_cast<double>(std::reduce(share.indices.begin(), share.indices.end()));
    for (auto bucket = static_cast<int>(share.finished); bucket < kBuckets; ++bucket) {
      replica.sum(bucket) += (bucket + 1) * total;
    }
  }

  void Contribute(int i, int from = 0, int to = kBuckets) {
    for (int bucket = from; bucket < to; ++bucket) {
      (*job_)[i].Contribute(Buffer::Of(&replicas_[i].sum(bucket), 1),
                            Buffer::Of(&replicas_[i].memory[bucket], 1));
    }
  }

  // The same, and waits for each.
  void Average(int i, int to) {
    for (int bucket = 0; bucket < to; ++bucket) {
      Operation average =
          Operation::AllReduce(Buffer::Of(&replicas_[i].sum(bucket), 1),
                               Buffer::Of(&replicas_[i].memory[bucket], 1), ReduceOp::kAvg);
      average.weight = 6;
      ASSERT_OK((*job_)[i].Contribute(average).Wait());
    }
  }

  // For a replica that has contributed, in a step that has lost a member.
  void MakeUp(int i, bool may_replay = true) {
    ASSERT_TRUE(Must((*job_)[i].AwaitContributions()).incomplete);
    Compute(i, Must(replicas_[i].sampler->MakeUp(may_replay, true)));
  }

  void On(const std::vector<int>& replicas, const std::function<void(Manager&, int)>& program) {
    InParallel(static_cast<int>(replicas.size()),
               [&](int i) { program((*job_)[replicas[i]], replicas[i]); });
  }

  void ExpectWholeBatch(Manager& manager, int i) {
    EXPECT_EQ(Must(manager.Commit()).samples, 24);
    EXPECT_THAT(std::span(replicas_[i].memory).first(kBuckets),
                ElementsAre(35.5, 71, 106.5, 142, 177.5));
    EXPECT_THAT(replicas_[i].sampler->Share(Must(manager.StartStep())).indices,
                Each(testing::Ge(48)));
  }

  EventFile events_;
  TempFolder folder_;
  std::array<Replica, 5> replicas_;
  std::optional<Job> job_;
};

TEST_F(MakingUp, SurvivorsSplitTheLostShareAndCommitTheWholeBatch) {
  Begin();
  job_->Kill(2);
  On({0, 1, 3}, [this](Manager& manager, int i) {
    Contribute(i);
    MakeUp(i);
    EXPECT_THAT(replicas_[i].batches, ElementsAre(testing::SizeIs(6), testing::SizeIs(2)));
    Contribute(i);
    ExpectWholeBatch(manager, i);
  });
  EXPECT_THAT(events_.All(Event::Kind::kAbort), IsEmpty());
}

TEST_F(MakingUp, AMemberThatDiesWhileItMakesUpLeavesBothItsShares) {
  Begin();
  job_->Kill(2);
  On({0, 1, 3}, [this](Manager&, int i) {
    Contribute(i);
    MakeUp(i);
  });
  job_->Kill(0);
  On({1, 3}, [this](Manager& manager, int i) {
    Contribute(i);
    MakeUp(i);
    Contribute(i);
    ExpectWholeBatch(manager, i);
  });
}

TEST_F(MakingUp, AThirdDeathInTheSameSamplesHasTheStepRetried) {
  Begin(5);
  std::vector<int> left = {0, 1, 2, 3, 4};
  for (int round = 0; round < 2; ++round) {
    job_->Kill(left.back());
    left.pop_back();
    On(left, [this](Manager&, int i) {
      Contribute(i);
      MakeUp(i);
    });
  }
  job_->Kill(2);
  On({0, 1}, [this](Manager& manager, int i) {
    Contribute(i);
    ASSERT_TRUE(Must(manager.AwaitContributions()).incomplete);
    EXPECT_THAT(replicas_[i].sampler->MakeUp(true, true).status(), Fails(kAborted, "keep dying"));
    EXPECT_FALSE(Must(manager.Commit()).committed);
  });
}

TEST_F(MakingUp, FinishedBucketsAreKeptAndTheLostBatchesAreReplayedWhole) {
  Begin(4, 3);
  job_->Run([this](Manager&, int i) { Average(i, 3); });
  // This one finds out that more have finished than the others do.
  Contribute(0, 3);
  const auto lost = replicas_[2].batches;
  job_->Kill(2);
  On({0, 1, 3}, [this](Manager& manager, int i) {
    if (i > 0) Contribute(i, 3);
    MakeUp(i);
    EXPECT_EQ(replicas_[i].finished, 3);
    Contribute(i);
    ExpectWholeBatch(manager, i);
  });
  EXPECT_THAT(lost, ElementsAre(replicas_[0].batches.at(2), replicas_[1].batches.at(2)));
}

TEST_F(MakingUp, BatchesThatMayComeOutDifferentlyAreNotReplayed) {
  Begin();
  job_->Run([this](Manager&, int i) { Average(i, 3); });
  job_->Kill(2);
  On({0, 1, 3}, [this](Manager& manager, int i) {
    Contribute(i, 3);
    ASSERT_TRUE(Must(manager.AwaitContributions()).incomplete);
    EXPECT_THAT(replicas_[i].sampler->MakeUp(false, true).status(),
                Fails(kAborted, "may not give"));
    EXPECT_FALSE(Must(manager.Commit()).committed);
  });
}

TEST_F(MakingUp, ANanInTheLostMembersFinishedPartIsFound) {
  Begin();
  replicas_[2].sum(0) = NAN;
  job_->Run([this](Manager& manager, int i) {
    Contribute(i, 0, 2);
    Operation third = Operation::AllReduce(Buffer::Of(&replicas_[i].sum(2), 1),
                                           Buffer::Of(&replicas_[i].memory[2], 1));
    third.blocking = true;
    ASSERT_OK(manager.Contribute(third).Wait());
  });
  job_->Kill(2);
  On({0, 1, 3}, [this](Manager& manager, int i) {
    Contribute(i, 3);
    MakeUp(i);
    Contribute(i);
    EXPECT_THAT(Must(manager.Commit()).reason, Fails(kNotFinite, "NaN"));
  });
}

TEST_F(MakingUp, AProgramThatDoesNotMakeUpCommitsNothing) {
  Begin();
  job_->Kill(2);
  On({0, 1, 3}, [this](Manager& manager, int i) {
    Contribute(i);
    EXPECT_THAT(Must(manager.Commit()).reason, Fails(kAborted, "not made up"));
    EXPECT_EQ(Must(manager.StartStep()).number, 1);
  });
}

TEST_F(MakingUp, TheLastHolderSavesBeforeItTakesTheLostSamples) {
  Begin(2, 0, {.checkpoints = {.folder = folder_ / "saved"}});
  job_->Kill(1);
  Contribute(0);
  EXPECT_THAT(events_.All(Event::Kind::kCheckpoint), IsEmpty());
  MakeUp(0);
  EXPECT_THAT(events_.All(Event::Kind::kCheckpoint), ElementsAre(testing::Field(&Event::step, 1)));
  Contribute(0);
  ExpectWholeBatch((*job_)[0], 0);
}

TEST_F(MakingUp, AfterTwoLossesTheLastHolderSavesThoughItHasJustDoneSo) {
  Begin(3, 0, {.checkpoints = {.folder = folder_ / "saved", .steps = 2}});
  int leader = 0;
  job_->Run([&](Manager& manager, int i) {
    for (int step = 1; step < 3; ++step) {
      ASSERT_OK(Must(manager.Commit()).reason);
      Compute(i, replicas_[i].sampler->Share(Must(manager.StartStep())));
    }
    if (manager.step().is_leader) leader = i;
  });
  job_->Kill((leader + 1) % 3);
  job_->Kill((leader + 2) % 3);
  Contribute(leader);
  MakeUp(leader);
  EXPECT_THAT(events_.All(Event::Kind::kCheckpoint),
              ElementsAre(testing::Field(&Event::step, 2), testing::Field(&Event::step, 3)));
}

TEST_F(MakingUp, ALastHolderThatCannotSaveNowRetries) {
  Begin(2, 0, {.checkpoints = {.folder = folder_ / "saved"}});
  job_->Kill(1);
  Contribute(0);
  ASSERT_TRUE(Must((*job_)[0].AwaitContributions()).incomplete);
  EXPECT_THAT(replicas_[0].sampler->MakeUp(true, false).status(),
              Fails(kAborted, "saves the state"));
  EXPECT_FALSE(Must((*job_)[0].Commit()).committed);
}

TEST(ForEachBatch, AHungMemberIsLeftOutAndItsShareMadeUpWithNoOptionSet) {
  Job job(3, {}, 0, absl::Milliseconds(200));
  std::latch last_step_begun(3);
  std::latch others_are_done(2);
  job.Run([&](Manager& manager, int i) {
    const auto sampler = Must(Sampler::Create(manager, {.size = 12, .global_batch = 12}));
    for (int number = 0; number < 5; ++number) {
      double sum = 0;
      double mean = 0;
      const bool hangs = i == 2 && number == 4;
      const auto compute = [&](std::span<const int64_t> batch) {
        sum += static_cast<double>(std::reduce(batch.begin(), batch.end()));
        if (hangs) others_are_done.wait();
      };
      const auto contribute = [&] {
        manager.Contribute(Buffer::Of(&sum, 1), Buffer::Of(&mean, 1));
      };
      // Nobody can be late before all are in the last step.
      manager.SetSlack(number < 4 ? kPatience : absl::ZeroDuration());
      const StepInfo step = Must(manager.StartStep());
      if (number == 4) last_step_begun.arrive_and_wait();
      const auto now = sampler->ForEachBatch(step, compute, contribute);
      const StepOutcome outcome = Must(manager.Commit());
      if (hangs) {
        EXPECT_THAT(outcome.reason.message(), HasSubstr("2 is left out"));
        return;
      }
      EXPECT_OK(outcome.reason);
      EXPECT_EQ(mean, 5.5);
      EXPECT_EQ(now->members.size(), number == 4 ? 2 : 3);
    }
    others_are_done.count_down();
  });
}

// It cannot tell its callbacks which averages are final, and they would add to those.
TEST(ForEachBatch, RetriesOnceAnAverageHasOverwrittenASum) {
  Job job(3);
  std::array<std::unique_ptr<Sampler>, 3> samplers;
  std::latch averaged(3);
  job.Run([&](Manager& manager, int i) {
    samplers[i] = Must(Sampler::Create(manager, {.size = 12, .global_batch = 12}));
    std::array<double, 4> memory = {};
    const auto average = [&](int bucket) {
      Operation operation = Operation::AllReduce(Buffer::Of(&memory.at(bucket + 1), 1),
                                                 Buffer::Of(&memory.at(bucket), 1));
      operation.blocking = true;
      return manager.Contribute(operation).Wait();
    };
    const auto contribute = [&] {
      EXPECT_OK(average(0));
      EXPECT_OK(average(1));
      averaged.arrive_and_wait();
      if (i < 2) average(2).IgnoreError();
    };
    const StepInfo step = Must(manager.StartStep());
    if (i == 2) {
      samplers[i]->Share(step);
      contribute();
      return job.Kill(i);
    }
    int batches = 0;
    const auto compute = [&](std::span<const int64_t>) { ++batches; };
    EXPECT_THAT(samplers[i]->ForEachBatch(step, compute, contribute).status(),
                Fails(kAborted, "may not give"));
    EXPECT_EQ(batches, 1);
    EXPECT_FALSE(Must(manager.Commit()).committed);
  });
}

TEST(Tally, RidesInTheVoteOfAStepThatCommits) {
  Job job(3);
  job.Run([](Manager& manager, int i) {
    EXPECT_EQ(Must(manager.ExtendTally(1)), 0);
    EXPECT_EQ(Must(manager.ExtendTally(2)), 1);
    for (int step = 0; step < 2; ++step) {
      ASSERT_OK(manager.StartStep());
      if (i > 0) manager.AddToTally(1, std::array<int64_t, 2>{i, -10});
      EXPECT_THAT(Must(manager.Commit()).tally, ElementsAre(0, 3, -20));
    }
    EXPECT_THAT(manager.FlightRecord(), testing::Not(HasSubstr("all_")));
  });
}

}  // namespace
}  // namespace stayline::test
