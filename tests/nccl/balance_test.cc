// Shares follow the time that a GPU takes, though the host only queues its work.

#include <array>

#include "absl/time/clock.h"

#include "tests/nccl/on_gpus.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

// The parameter says whether the gradients, and the work on them, are on a GPU.
using Straggler = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(, Straggler, testing::Bool());

// The sums lie two places after their averages, so the fast wait for the slow one in the middle of
// their contributions. That must not count as their own time.
TEST_P(Straggler, GetsASmallerShare) {
  constexpr int kBuckets = 5;
  Job job(3);
  job.Run([](Manager& manager, int i) {
    const auto sampler = Must(Sampler::Create(manager, {.size = 12, .global_batch = 12}));
    Gpu& gpu = *Must(Gpu::Open(i));
    const Gpu::Stream stream = Must(gpu.NewStream());
    std::array<float, kBuckets + 2> host = {};
    const Mirror mirror(Buffer::Of(host), nullptr, i);
    Buffer memory = GetParam() ? mirror.twin() : Buffer::Of(host);
    if (GetParam()) memory.stream = stream.get();

    const auto compute = [&](std::span<const int64_t> batch) {
      const auto work = [time = std::ssize(batch) * absl::Milliseconds(i == 1 ? 20 : 1)] {
        absl::SleepFor(time);
      };
      GetParam() ? gpu.Notify(work, stream.get()).IgnoreError() : work();
    };
    const auto contribute = [&] {
      for (int bucket = 0; bucket < kBuckets; ++bucket) {
        manager.Contribute(memory.Slice(bucket + 2, 1), memory.Slice(bucket, 1));
      }
    };
    int64_t share = 4;
    for (int step = 0; step < 200 && share >= 4; ++step) {
      ASSERT_OK(sampler->ForEachBatch(Must(manager.StartStep()), compute, contribute));
      const StepOutcome outcome = Must(manager.Commit());
      ASSERT_OK(outcome.reason);
      share = outcome.contributors.at(1).samples;
    }
    EXPECT_LT(share, 4);
  });
}

}  // namespace
}  // namespace stayline::test
