// G10 in C++: gradients that are not finite, and replicas whose state differs.

#include <cctype>
#include <limits>
#include <set>

#include "base/status.h"
#include "checkpoint/folder.h"
#include "device/finite.h"
#include "manager/auditor.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename Bits>
void ExpectFoundAnywhere(DType dtype, Bits greatest, Bits infinity) {
  constexpr Bits kSign = Bits{1} << ((8 * sizeof(Bits)) - 1);
  for (size_t count = 1; count < 40; ++count) {
    std::vector<Bits> values(count + 1, greatest | kSign);
    values.back() = infinity;  // Past the end.
    const Buffer buffer = {.data = values.data(), .count = count, .dtype = dtype};
    EXPECT_TRUE(IsFinite(buffer));
    for (size_t at = 0; at < count; ++at) {
      for (const Bits bad :
           std::array<Bits, 3>{infinity, Bits(infinity | kSign), Bits(infinity + 1)}) {
        const Bits good = std::exchange(values[at], bad);
        EXPECT_FALSE(IsFinite(buffer)) << count << " " << at;
        values[at] = good;
      }
    }
  }
}

TEST(IsFinite, FindsANanOrAnInfinityOfEachTypeAnywhere) {
  ExpectFoundAnywhere<uint16_t>(DType::kFloat16, 0x7bff, 0x7c00);
  ExpectFoundAnywhere<uint16_t>(DType::kBFloat16, 0x7f7f, 0x7f80);
  ExpectFoundAnywhere<uint32_t>(DType::kFloat32, 0x7f7f'ffff, 0x7f80'0000);
  ExpectFoundAnywhere<uint64_t>(DType::kFloat64, 0x7fef'ffff'ffff'ffff, 0x7ff0'0000'0000'0000);
  std::vector<int32_t> integers(9, -1);
  EXPECT_TRUE(IsFinite(Buffer::Of(integers)));
}

// Three replicas, or as many as a test says, whose weights grow by 1 in each step.
class Damage : public testing::Test {
 protected:
  // Called with the replica and the step, once the gradient has been computed.
  using Fault = std::function<void(int, const StepInfo&, std::vector<float>& gradient)>;

  void Begin(int replicas = 3, size_t weights = 1000) {
    job_.emplace(0, options_, replicas);
    size_ = weights;
    for (int i = 0; i < replicas; ++i) Add();
  }

  void Add() {
    Manager& manager = job_->Add(options_);
    weights_.at(count_).assign(size_, 0);
    ASSERT_OK(manager.RegisterBuffer("weights", Buffer::Of(weights_.at(count_++))));
  }

  absl::Status TrainOne(int i, int64_t until, const Fault& fault) {
    Manager& manager = (*job_)[i];
    for (;;) {
      ASSIGN_OR_RETURN(const StepInfo step, manager.StartStep());
      if (step.number >= until) return absl::OkStatus();
      // It depends on the first weight, as a gradient does on all.
      std::vector<float> gradient(10, 1 + (0 * weights_.at(i)[0]));
      if (fault != nullptr) fault(i, step, gradient);
      std::vector<float> mean(gradient.size());
      manager.Contribute(Buffer::Of(gradient), Buffer::Of(mean));
      ASSIGN_OR_RETURN(const StepOutcome outcome, manager.Commit());
      if (!outcome.committed) continue;
      for (size_t k = 0; k < std::min<size_t>(size_, 10); ++k) weights_.at(i)[k] += mean[k];
      if (after_update_ != nullptr) after_update_(i, step.number);
    }
  }

  std::vector<absl::Status> Train(int64_t until, const Fault& fault = nullptr) {
    std::vector<absl::Status> endings(count_);
    job_->Run([&](Manager&, int i) { endings[i] = TrainOne(i, until, fault); });
    return endings;
  }

  void ExpectWeightsAfter(float steps) const {
    std::vector<float> expected(size_);
    std::fill_n(expected.begin(), 10, steps);
    for (int i = 0; i < count_; ++i) EXPECT_TRUE(weights_.at(i) == expected) << "replica " << i;
  }

  // What replica 0 has recorded.
  std::vector<std::string> Reasons(Event::Kind kind) {
    std::vector<std::string> reasons;
    for (const Event& event : events_.All(kind)) {
      if (event.replica.text == "0") reasons.push_back(event.reason);
    }
    return reasons;
  }

  // Replaces the job by one replica, and returns the step that it resumes at.
  int64_t Resume() {
    job_.reset();
    count_ = 0;
    Begin(1, size_);
    return Must((*job_)[0].StartStep()).number;
  }

  // Large enough for the audit to see only a window of it in a step, and next to none at the pace
  // of these steps.
  static constexpr size_t kLarge = 2 * AuditBudget::kSmallStateBytes / sizeof(float);

  EventFile events_;
  const TempFolder folder_;
  ManagerOptions options_ = {.events_path = events_.path()};
  std::function<void(int replica, int64_t step)> after_update_;
  std::array<std::vector<float>, 4> weights_;
  std::optional<Job> job_;
  size_t size_ = 0;
  int count_ = 0;
};

const auto kAllOk = Each(testing::Property(&absl::Status::ok, true));

TEST_F(Damage, ANanOrAnInfinityThatPassesCostsOneRetry) {
  Begin();
  std::set<int64_t> struck;
  EXPECT_THAT(Train(10,
                    [&](int i, const StepInfo& step, std::vector<float>& gradient) {
                      if (i != 1 || !struck.insert(step.number).second) return;
                      gradient[step.number] = step.number % 2 == 0 ? kNan : -kInfinity;
                    }),
              kAllOk);
  ExpectWeightsAfter(10);
  EXPECT_EQ(Reasons(Event::Kind::kNonFinite).size(), 10);
  EXPECT_EQ(Reasons(Event::Kind::kAbort).size(), 10);
}

TEST_F(Damage, ANanThatPersistsSavesAndStopsTheJobAndNamesItsSource) {
  options_.checkpoints.folder = folder_ / "saved";
  Begin();
  EXPECT_THAT(
      Train(10,
            [](int i, const StepInfo& step, std::vector<float>& gradient) {
              if (i > 0 && step.number == 4) gradient[0] = kNan;
            }),
      Each(Fails(kNotFinite, "at step 4: the gradient of 1 and 2 has a NaN or an infinity, in 5")));
  EXPECT_EQ(events_.All(Event::Kind::kCheckpoint).size(), 1);
  EXPECT_EQ(Resume(), 4);
  ExpectWeightsAfter(4);
}

TEST_F(Damage, ANanThatStaysWithOneReplicaHasItBenched) {
  Begin();
  job_->Run([&](Manager& manager, int i) {
    absl::Status status = TrainOne(i, 10, [](int index, const StepInfo& step, auto& gradient) {
      if (index == 2 && step.number >= 4) gradient[0] = kNan;
    });
    if (status.ok()) status = manager.Finish();
    EXPECT_EQ(status.code(), i == 2 ? kJobFinished : absl::StatusCode::kOk);
  });
  EXPECT_EQ(weights_[0][0], 10);
}

TEST_F(Damage, FinitePartsThatOverflowAreNotApplied) {
  Begin(2);
  EXPECT_THAT(Train(1,
                    [](int, const StepInfo&, std::vector<float>& gradient) {
                      gradient[7] = std::numeric_limits<float>::max();
                    }),
              Each(Fails(kNotFinite, "the gradient has a NaN or an infinity")));
  ExpectWeightsAfter(0);
}

TEST_F(Damage, AProgramsOwnReductionsAndValidationMayCarryInfinities) {
  Job(2).Run([](Manager& manager, int i) {
    float best = i == 0 ? kInfinity : 1;
    ASSERT_OK(manager.StartStep());
    manager.Submit(Operation::AllReduce(Buffer::Of(&best, 1), ReduceOp::kMax));
    EXPECT_OK(Must(manager.Commit()).reason);
    ASSERT_OK(manager.StartReadOnlyStep());
    manager.AllReduce(Buffer::Of(&best, 1));
    EXPECT_OK(Must(manager.Commit()).reason);
    EXPECT_EQ(best, kInfinity);
  });
}

TEST_F(Damage, AGradientIsSearchedBeforeTheProgramGetsItBack) {
  Job(2).Run([](Manager& manager, int) {
    ASSERT_OK(manager.StartStep());
    std::vector<float> gradient(100'000, 1);
    ASSERT_OK(manager.AllReduce(Buffer::Of(gradient)).Wait());
    std::ranges::fill(gradient, kNan);
    EXPECT_OK(Must(manager.Commit()).reason);
  });
}

TEST_F(Damage, AFlippedBitIsHealedAndNamedOnAnyReplica) {
  Begin();
  after_update_ = [&](int i, int64_t step) {
    if (step == 3 * i) weights_.at(i).back() = 1e-45F;
  };
  EXPECT_THAT(Train(10), kAllOk);
  ExpectWeightsAfter(10);
  EXPECT_THAT(Reasons(Event::Kind::kDamage),
              ElementsAre(HasSubstr("at step 1: the state of 0 differs"),
                          "at step 4: the state of 1 differs from the others', and will be healed: "
                          "'weights' has one value on 0 and 2, another on 1",
                          HasSubstr("at step 7: the state of 2 differs")));
}

TEST_F(Damage, TheWindowsOfALargeStateGetToEveryByte) {
  Begin(3, kLarge);
  EXPECT_THAT(Train(3), kAllOk);
  weights_[0].back() = 1;
  job_->Run([](Manager& manager, int) {
    do {
      ASSERT_OK(manager.StartStep());
      absl::SleepFor(
          absl::Milliseconds(10));  // The step's compute, which earns the audit its time.
    } while (Must(manager.Commit()).committed);
    Pass(manager);
  });
  ExpectWeightsAfter(3);
}

TEST_F(Damage, AWeightThatMakesTheGradientNanIsHealed) {
  Begin(3, kLarge);
  after_update_ = [&](int i, int64_t step) {
    if (i == 0 && step == 4) weights_[0][0] = kInfinity;
  };
  EXPECT_THAT(Train(7), kAllOk);
  ExpectWeightsAfter(7);
  EXPECT_EQ(Reasons(Event::Kind::kAbort).size(), 1);
}

TEST_F(Damage, WithNoMajorityTheJobStopsAndNamesTheBuffer) {
  options_.checkpoints = {.folder = folder_ / "saved", .steps = 2};
  Begin(2);
  after_update_ = [&](int i, int64_t step) {
    if (i == 0 && step == 3) weights_[0].back() = 1;
  };
  EXPECT_THAT(Train(10), Each(Fails(kRanksDisagree,
                                    "at step 4: the replicas' states differ, with no majority: "
                                    "'weights' has one value on 0, another on 1")));
  EXPECT_EQ(Resume(), 2);
  ExpectWeightsAfter(2);
}

TEST_F(Damage, AReplicaThatDiffersAgainStopsTheJobAndASoundOneSaves) {
  options_.checkpoints.folder = folder_ / "saved";
  Begin();
  after_update_ = [&](int i, int64_t step) {
    if (i == 0 && step >= 3) weights_[0].back() = 1;
  };
  EXPECT_THAT(Train(10), Each(Fails(kRanksDisagree, "of 0 differs from the others' again")));
  EXPECT_EQ(Resume(), 5);
  ExpectWeightsAfter(5);
}

TEST_F(Damage, ReachesNoPeriodicCheckpoint) {
  options_.checkpoints = {.folder = folder_ / "saved", .steps = 5};
  Begin(3, kLarge);
  after_update_ = [&](int i, int64_t step) {
    if (i == 0 && step == 4) weights_[0].back() = 1;
  };
  EXPECT_THAT(Train(7), kAllOk);
  EXPECT_EQ(Resume(), 5);
  ExpectWeightsAfter(5);
}

TEST_F(Damage, ReachesNoCheckpointThatTheClockAsksFor) {
  options_.checkpoints = {.folder = folder_ / "saved", .every = absl::Nanoseconds(1), .keep = 1000};
  Begin(3, kLarge);
  after_update_ = [&](int i, int64_t step) {
    if (i == 0 && step == 4) weights_[0].back() = 1;
  };
  int64_t steps = 5;
  Eventually("a checkpoint after the damage", [&] {
    EXPECT_THAT(Train(++steps), kAllOk);
    return std::ranges::any_of(events_.All(Event::Kind::kCheckpoint),
                               [](const Event& saved) { return saved.step >= 5; });
  });
  job_.reset();
  const checkpoint::Folder folder(options_.checkpoints.folder, {});
  for (const Version& version : Must(folder.List())) {
    ExpectWeightsAfter(static_cast<float>(Resume()));
    job_.reset();
    std::filesystem::remove(folder.PathOf(version));
  }
}

TEST_F(Damage, ReachesNoCheckpointOfADrain) {
  options_.checkpoints.folder = folder_ / "saved";
  Begin(3, kLarge);
  after_update_ = [&](int i, int64_t step) {
    if (step == 3) (*job_)[i].Leave();
    if (i == 0 && step == 4) weights_[0].back() = 1;  // After the last step.
  };
  EXPECT_THAT(Train(10), Each(Fails(kLeft, "left")));
  EXPECT_EQ(Resume(), 5);
  ExpectWeightsAfter(5);
}

TEST_F(Damage, DoesNotOutlastTheFinish) {
  options_.checkpoints.folder = folder_ / "saved";
  Begin(3, kLarge);
  EXPECT_THAT(Train(5), kAllOk);
  weights_[0].back() = 1;
  job_->Run([](Manager& manager, int) { EXPECT_OK(manager.Finish()); });
  ExpectWeightsAfter(5);
  EXPECT_EQ(Resume(), 5);
  ExpectWeightsAfter(5);
}

TEST_F(Damage, ThatAJoinerHasCopiedIsHealedBeforeItsFirstStepCommits) {
  Begin(3, kLarge);
  EXPECT_THAT(Train(3), kAllOk);
  job_->Run([](Manager& manager, int) { Pass(manager); });
  Add();
  job_->Run([&](Manager& manager, int i) {
    if (i < 3) {
      ASSERT_OK(manager.AwaitChange());
      Pass(manager);
    }
    if (i == 0) std::fill(weights_[0].begin() + 10, weights_[0].end(), 1);
    EXPECT_EQ(Must(manager.StartStep()).members.size(), 4);
    EXPECT_THAT(Must(manager.Commit()).reason, Fails(kCorrupt, "the state of 0"));
    Pass(manager);
  });
  ExpectWeightsAfter(3);
}

TEST_F(Damage, AHealThatIsNotWholeShowsAfterTheFirstUpdate) {
  Begin(1, kLarge);
  EXPECT_THAT(Train(3), kAllOk);
  Add();
  // The update depends on something that is not registered, and that the joiner lacks.
  after_update_ = [&](int i, int64_t) { weights_.at(i).back() += i == 0 ? 1 : 2; };
  EXPECT_THAT(Train(1'000'000), Each(Fails(kRanksDisagree, "of 1 differs from the others' again")));
  const Step healed = events_.All(Event::Kind::kHeal).at(0).step;
  EXPECT_EQ(events_.All(Event::Kind::kDamage).at(0).step, healed + 1);
}

TEST_F(Damage, AValueThatMustBeEqualIsNamed) {
  Job(2).Run([](Manager& manager, int i) {
    for (int step = 0; step < 3; ++step) Pass(manager);
    ASSERT_OK(manager.StartStep());
    manager.RequireEqual("rate", i == 0 ? "0.1" : "0.2");
    EXPECT_THAT(manager.Commit(),
                Fails(kRanksDisagree, absl::StrCat("'rate' has one value on 0, another on 1 (here ",
                                                   i == 0 ? "0.1" : "0.2")));
  });
}

TEST_F(Damage, WhatIsOnlyCopiedMayDiffer) {
  std::array<int, 2> statistics = {};
  Job(2, {.audit_steps = 1}).Run([&](Manager& manager, int i) {
    ASSERT_OK(manager.RegisterBuffer("mean", Buffer::Of(&statistics.at(i), 1), StateKind::kCopied));
    for (int step = 0; step < 3; ++step, statistics.at(i) += i) Pass(manager);
  });
}

TEST_F(Damage, AuditStepsComparesTheWholeState) {
  options_.audit_steps = 5;
  Begin(3, kLarge);
  after_update_ = [&](int i, int64_t step) {
    if (i == 1 && step == 4) weights_[1].back() = 1;
  };
  EXPECT_THAT(Train(6), kAllOk);
  EXPECT_THAT(Reasons(Event::Kind::kDamage), ElementsAre(HasSubstr("at step 5")));
}

TEST_F(Damage, ReplicasThatDoNotStartEqualAreCaughtInTheFirstStep) {
  Job(2, {.init_sync = false}).Run([](Manager& manager, int) {
    ASSERT_OK(manager.StartStep());
    EXPECT_THAT(manager.Commit(), Fails(kRanksDisagree, "at step 0"));
  });
}

TEST(AuditBudget, SpendsItsShareOfTheTimeWhateverTheOverhead) {
  const absl::Duration step = absl::Milliseconds(100);
  for (const absl::Duration overhead : {absl::Microseconds(1), absl::Milliseconds(30)}) {
    AuditBudget budget;
    absl::Duration hashing;
    absl::Duration spent;
    for (int i = 0; i < 20'000; ++i) {
      const uint64_t bytes = budget.Earn(step);
      if (bytes == 0) continue;
      const absl::Duration time = absl::Seconds(static_cast<double>(bytes) / 5e9);
      budget.Spend(overhead, time, bytes);
      hashing += time;
      spent += overhead + time;
    }
    EXPECT_NEAR(absl::FDivDuration(spent, 20'000 * step), AuditBudget::kShare, 1e-4);
    EXPECT_GT(absl::FDivDuration(hashing, spent), 0.45);
  }
}

// Each member is a letter for its digest: in upper case if it is established, in lower case if it
// has just healed, and after a question mark if no audit has seen its copy.
std::string MinorityOf(const std::string& members) {
  std::vector<protocol::Ballot> ballots;
  bool unchecked = false;
  for (const char letter : members) {
    if (letter != '?') {
      using enum protocol::Trust;
      const auto checked = std::isupper(letter) != 0 ? kEstablished : kJustHealed;
      ballots.push_back({.trust = unchecked ? kUnchecked : checked,
                         .digest = static_cast<uint64_t>(std::tolower(letter))});
    }
    unchecked = letter == '?';
  }
  const std::optional<std::vector<Rank>> minority = protocol::Minority(ballots);
  if (!minority.has_value()) return "none";
  std::string ranks;
  for (const Rank rank : *minority) absl::StrAppend(&ranks, rank.value());
  return ranks;
}

TEST(Majority, JoinersCountOnlyAsFarAsTheyHaveBeenChecked) {
  EXPECT_EQ(MinorityOf("BAA"), "0");
  EXPECT_EQ(MinorityOf("AABB"), "none");
  EXPECT_EQ(MinorityOf("ABC"), "none");
  EXPECT_EQ(MinorityOf("AB?b?b"), "none") << "copies of damage are no majority";
  EXPECT_EQ(MinorityOf("AAB?b?b"), "234");
  EXPECT_EQ(MinorityOf("Ab"), "1") << "its heal was not whole";
  EXPECT_EQ(MinorityOf("ABa"), "1");
  EXPECT_EQ(MinorityOf("Abb"), "none") << "two heals may lack the same";
  EXPECT_EQ(MinorityOf("?a?a?b"), "2");
}

}  // namespace
}  // namespace stayline::test
