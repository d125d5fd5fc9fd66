// Telling a bad sample from a bad replica, with real Managers.

#include <atomic>
#include <cmath>
#include <set>

#include "base/mutex.h"
#include "base/status.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class BadSamples : public testing::Test {
 protected:
  // What comes of a share on a replica: an error, or a gradient.
  using Compute = std::function<absl::StatusOr<float>(int replica, const std::vector<int64_t>&)>;

  static Compute FailsOn(const std::set<int64_t>& bad, const absl::StatusOr<float>& how) {
    return [=](int, const std::vector<int64_t>& share) {
      return std::ranges::any_of(share, [&](int64_t i) { return bad.contains(i); }) ? how : 1;
    };
  }

  // Two epochs.
  std::vector<absl::Status> Train(int replicas, const Compute& compute) {
    job_.emplace(replicas, options_);
    std::vector<absl::Status> results(replicas);
    job_->Run([&](Manager& manager, int i) { results[i] = TrainOne(manager, i, compute); });
    return results;
  }

  absl::Status TrainOne(Manager& manager, int i, const Compute& compute) {
    const auto sampler = Must(Sampler::Create(manager, data_));
    for (;;) {
      ASSIGN_OR_RETURN(const StepInfo step, manager.StartStep());
      if (sampler->epoch() == 2) return manager.Finish();
      const std::vector<int64_t> share = sampler->Share(step).indices;
      absl::StatusOr<float> gradient = compute(i, share);
      gradient.ok() ? void(manager.AllReduce(Buffer::Of(&*gradient, 1)))
                    : manager.ReportError(gradient.status());
      ASSIGN_OR_RETURN(const StepOutcome outcome, manager.Commit());
      const MutexLock lock(mutex_);
      if (outcome.committed) used_.insert(share.begin(), share.end());
      trials_ += step.trial.has_value() && step.contributes ? 1 : 0;
    }
  }

  void ExpectAllUsedTwiceBut(const std::set<int64_t>& skipped) {
    for (int64_t i = 0; i < data_.size; ++i) {
      EXPECT_EQ(used_.count(i), skipped.contains(i) ? 0 : 2) << "sample " << i;
    }
  }

  EventFile events_;
  ManagerOptions options_ = {.events_path = events_.path()};
  SamplerOptions data_ = {.size = 100, .global_batch = 24};
  std::optional<Job> job_;
  Mutex mutex_;
  std::multiset<int64_t> used_;
  int trials_ = 0;
};

TEST_F(BadSamples, StopTheJobAndAreNamedAfterFewTrialsOfALargeShare) {
  data_ = {.size = 30000, .global_batch = 3 * 4096, .shuffle = false};
  EXPECT_THAT(
      Train(3, FailsOn({20011}, absl::DataLossError("cut short"))),
      Each(Fails(kBadSample, "step 1: sample 20011 fails wherever it is tried: cut short")));
  EXPECT_LE(trials_, 12 + 5);
  ASSERT_EQ(events_.All(Event::Kind::kCheckpoint).size(), 1);
  EXPECT_EQ(events_.All(Event::Kind::kCheckpoint)[0].step, 1);
}

TEST_F(BadSamples, AreSkippedOnceForAllEpochs) {
  options_.max_skipped_samples = 4;
  data_.shuffle = false;
  const std::set<int64_t> bad = {3, 4, 17, 60};
  for (const int replicas : {1, 3}) {
    for (const absl::StatusOr<float>& how :
         {absl::StatusOr<float>(NAN), absl::StatusOr<float>(absl::AbortedError("a veto"))}) {
      used_.clear();
      EXPECT_THAT(Train(replicas, FailsOn(bad, how)), Each(absl::OkStatus()));
      ExpectAllUsedTwiceBut(bad);
    }
  }
  EXPECT_EQ(events_.All(Event::Kind::kSkip).size(), 2 * (1 + 3) * bad.size());
  EXPECT_THAT(events_.All(Event::Kind::kSkip)[0].reason,
              HasSubstr("skipped sample 3: the gradient"));
}

TEST_F(BadSamples, PastTheLimitStopTheJob) {
  data_.max_skipped_samples = 1;
  data_.shuffle = false;
  EXPECT_THAT(Train(2, FailsOn({3, 60}, NAN)), Each(Fails(kBadSample, "sample 60 fails")));
}

TEST_F(BadSamples, ThatAreAllOfAShareOrOfAStepDoNotComeBack) {
  options_.max_skipped_samples = 2;
  data_ = {.size = 7, .replica_batch = 1, .shuffle = false};
  EXPECT_THAT(Train(2, FailsOn({2, 6}, NAN)), Each(absl::OkStatus()));
  ExpectAllUsedTwiceBut({2, 6});
}

TEST_F(BadSamples, AreNotBlamedForABugThatFailsOnAll) {
  options_.max_skipped_samples = 1000;
  const auto bug = [](int, const std::vector<int64_t>& share) -> absl::StatusOr<float> {
    return share.empty() ? absl::StatusOr<float>(0) : absl::InternalError("a bug");
  };
  EXPECT_THAT(Train(3, bug), Each(Fails(kAborted, "every sample that was tried: a bug")));
  EXPECT_EQ(trials_, 4);
}

TEST_F(BadSamples, AreNotBlamedForABatchThatIsTooLarge) {
  options_.max_skipped_samples = 1000;
  const auto tight = [](int, const std::vector<int64_t>& share) -> absl::StatusOr<float> {
    return share.size() < 5 ? absl::StatusOr<float>(0) : absl::ResourceExhaustedError("no memory");
  };
  EXPECT_THAT(Train(2, tight),
              Each(Fails(kAborted, "no sample in it was found to fail by itself")));
}

TEST_F(BadSamples, AreNotBlamedForAnOutageThatPasses) {
  std::atomic<int> failures = 0;
  const auto outage = [&](int, const std::vector<int64_t>& share) -> absl::StatusOr<float> {
    if (share.empty() || ++failures > 9) return 1;
    return absl::UnavailableError("the disk is away");
  };
  EXPECT_THAT(Train(1, outage), Each(absl::OkStatus()));
  ExpectAllUsedTwiceBut({});
}

TEST_F(BadSamples, AreNotBlamedForABadReplicaWhichIsBenchedAndNamed) {
  for (const absl::StatusOr<float>& how :
       {absl::StatusOr<float>(NAN), absl::StatusOr<float>(absl::InternalError("its GPU"))}) {
    used_.clear();
    std::atomic<bool> named = false;
    const auto compute = [&](int replica, const std::vector<int64_t>& share) {
      if (job_->lighthouse().StateOf("1") == "standby") named = true;
      return replica == 1 && !share.empty() ? how : 1;
    };
    EXPECT_THAT(Train(3, compute),
                ElementsAre(absl::OkStatus(), Fails(kJobFinished, ""), absl::OkStatus()));
    EXPECT_TRUE(named);
    ExpectAllUsedTwiceBut({});
  }
}

}  // namespace
}  // namespace stayline::test
