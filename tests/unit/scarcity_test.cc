// Running out of descriptors or of shared memory, at whatever point that may come.

#include "tests/support/census.h"
#include "tests/support/job.h"
#include "tests/support/lower_limit.h"

namespace stayline::test {
namespace {

// Trains one step. Either that commits with the right sum, or there is an error.
absl::Status TryStep(Manager& manager, int index) {
  for (;;) {
    const absl::StatusOr<StepInfo> step = manager.StartStep();
    if (!step.ok()) return step.status();
    std::vector<int> values(100'000, index + 1);
    manager.AllReduce(Buffer::Of(values), Average::kNone);
    const absl::StatusOr<StepOutcome> outcome = manager.Commit();
    if (!outcome.ok()) return outcome.status();
    if (outcome->reason.code() == kExhausted) return outcome->reason;
    if (!outcome->committed) continue;
    EXPECT_THAT(values, testing::Each(step->members.size() == 2 ? 3 : index + 1));
    return absl::OkStatus();
  }
}

TEST(Scarcity, OfDescriptorsGivesAnErrorThatSaysSoAtEveryPointOfAFirstStep) {
  const Census before = Census::Take();
  int refusals = 0;
  for (int spare = 0, successes = 0; successes < 3; ++spare) {
    ASSERT_LT(spare, 100);
    Job job(2);
    std::array<absl::Status, 2> results;
    {
      const auto restore = LowerLimit(RLIMIT_NOFILE, Census::Take().descriptors + spare - 1);
      job.Run([&](Manager& manager, int i) {
        results[i] = TryStep(manager, i);
        job.Kill(i);
      });
    }
    for (const absl::Status& result : results) {
      if (result.ok()) continue;
      EXPECT_THAT(result, Fails(kExhausted, "Too many open files"));
      ++refusals;
    }
    successes += results[0].ok() && results[1].ok() ? 1 : 0;
  }
  EXPECT_GT(refusals, 10);
  ExpectNoMoreThan(before);
}

// Shared memory is anonymous, so /dev/shm plays no part; a limit on file sizes refuses it.
TEST(Scarcity, OfSharedMemoryFallsBackToSockets) {
  const auto restore = LowerLimit(RLIMIT_FSIZE, 1);
  Job job(2);
  job.Run([](Manager& manager, int i) { EXPECT_OK(TryStep(manager, i)); });
  EXPECT_EQ(job[0].step().members.size(), 2);
  EXPECT_EQ(Census::Take().shared_mappings, 0);
}

}  // namespace
}  // namespace stayline::test
