// Streams, order, mistakes and failures with GPU buffers.

#include <algorithm>
#include <random>

#include "absl/time/clock.h"

#include "base/clock.h"
#include "manager/compute_timer.h"
#include "tests/gpu/ranks.h"
#include "tests/support/census.h"
#include "tests/support/mirror.h"

namespace stayline::test {
namespace {

using testing::AnyOf;
using testing::Each;

class GpuBehaviour : public testing::TestWithParam<Flavor> {
  void SetUp() override { SKIP_WITHOUT_GPU(); }
};

INSTANTIATE_TEST_SUITE_P(, GpuBehaviour, AllFlavors(), NameOfFlavor);

// Integers on the GPU.
struct Numbers {
  Numbers(size_t count, int value) : host(count, value), mirror(Buffer::Of(host)) {}

  Buffer buffer(void* stream = nullptr) const {
    Buffer twin = mirror.twin();
    twin.stream = stream;
    return twin;
  }
  const std::vector<int>& Read() const {
    mirror.Download();
    return host;
  }

  std::vector<int> host;
  Mirror mirror;
};

void ExpectWorking(RankContext& context) {
  const Numbers numbers(1000, context.rank() + 1);
  ASSERT_OK(context.group().AllReduce(numbers.buffer()));
  EXPECT_THAT(numbers.Read(), Each(6));
}

TEST_P(GpuBehaviour, AnOperationComesAfterItsStreamAndBeforeOneThatWaits) {
  OnEachRank(GetParam(), [](RankContext& context) {
    ExpectWorking(context);
    Gpu& gpu = context.gpu();
    const Numbers source(1000, context.rank() + 1);
    const Numbers sum(1000, -1);
    const Numbers result(1000, -1);
    const Gpu::Stream reader = Must(gpu.NewStream());
    Gate gate(gpu);
    ASSERT_OK(gpu.Copy(sum.buffer().data, source.buffer().data, 4000, gate.stream()));
    const Work work = context.group().Submit(Operation::AllReduce(sum.buffer(gate.stream())));
    EXPECT_THAT(work.WaitFor(absl::Milliseconds(20)), Fails(kDeadline, "still running"));

    // Only NCCL in this process can launch behind a stream that has yet to run.
    if (!GetParam().nccl() || GetParam().base == Base::kBaby) gate.Open();
    ASSERT_OK(work.WaitOnStream(reader.get()));
    ASSERT_OK(gpu.Copy(result.buffer().data, sum.buffer().data, 4000, reader.get()));
    gate.Open();
    ASSERT_OK(gpu.Synchronize(reader.get()));
    EXPECT_THAT(result.Read(), Each(6));
    EXPECT_OK(work.Wait());
  });
}

TEST(GpuComputeTime, LastsUntilTheStreamIsDoneAndCountsAnOverlapOnce) {
  SKIP_WITHOUT_GPU();
  Gpu& gpu = *Must(Gpu::Open(0));
  const Numbers numbers(1, 0);
  Gate gate(gpu);
  ComputeTimer timer;
  const absl::Time before = SteadyNow();
  timer.Start();
  timer.Follow(numbers.buffer(gate.stream()));
  timer.Pause();
  timer.Resume();
  timer.Stop();
  absl::SleepFor(absl::Milliseconds(50));
  gate.Open();
  ASSERT_OK(gpu.Synchronize(gate.stream()));
  const absl::Duration total = timer.Total();
  EXPECT_GE(total, absl::Milliseconds(50));
  EXPECT_LE(total, SteadyNow() - before);
}

TEST_P(GpuBehaviour, AStreamThatNeverEndsIsATimeout) {
  OnEachRank(GetParam(), [](RankContext& context) {
    ExpectWorking(context);
    const Numbers numbers(1000, 1);
    {
      Gate gate(context.gpu());
      Operation operation = Operation::AllReduce(numbers.buffer(gate.stream()));
      operation.timeout = absl::Milliseconds(200);
      const Work work = context.group().Submit(operation);
      Eventually("the failure", [&] { return !context.group().status().ok(); });
      gate.Open();
      EXPECT_THAT(work.Wait(), AnyOf(Fails(kDeadline, "never"), Fails(kPeerLost, "lost")));
    }
    context.Configure();
    ExpectWorking(context);
  });
}

TEST_P(GpuBehaviour, MetricsOnTheHostMixWithOperationsOnTheGpu) {
  OnEachRank(GetParam(), [](RankContext& context) {
    const Metrics metrics({std::shared_ptr<void>(), &context.group()});
    EXPECT_EQ(Must(metrics.Sum(1)), 3);
    const Numbers numbers(100'000, 1);
    std::vector<Work> works;
    for (int round = 0; round < 5; ++round) {
      works.push_back(context.group().Submit(Operation::AllReduce(numbers.buffer())));
      EXPECT_EQ(Must(metrics.Max(round + context.rank())), round + 2);
    }
    ASSERT_OK(context.group().Barrier());
    EXPECT_THAT(numbers.Read(), Each(243));
    for (const Work& work : works) EXPECT_OK(work.Wait());
  });
}

// Each rank submits its messages in an order of its own. On the double all of a process's kernels
// share one queue here, so two ranks that launched in different orders would never finish.
TEST_P(GpuBehaviour, MessagesInAnyOrderAmongCollectives) {
  const auto program = [](RankContext& context) {
    constexpr size_t kCount = 5000;
    constexpr int kTags = 4;
    const Numbers own(kCount, context.rank());
    const Numbers sum(kCount, 1);
    const Numbers received(kCount * 3 * kTags, context.rank());
    std::vector<Operation> operations(3, Operation::AllReduce(sum.buffer()));
    for (int index = 0; index < 3 * kTags; ++index) {
      const Rank peer(index / kTags);
      if (peer == context.rank()) continue;
      operations.push_back(Operation::Send(own.buffer(), peer, index % kTags));
      operations.push_back(
          Operation::Recv(received.buffer().Slice(index * kCount, kCount), peer, index % kTags));
    }
    std::mt19937 random(context.rank());
    for (int round = 0; round < 5; ++round) {
      std::ranges::shuffle(operations, random);
      ASSERT_OK(context.group().Run(Operation::Batch(operations)));
    }
    EXPECT_THAT(sum.Read(), Each(14'348'907));
    const std::vector<int>& values = received.Read();
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], i / (kCount * kTags));
  };
  OnEachRank(GetParam(), program, {{"GPU_DOUBLE_FAULTS", "kOneAtATime"}});
}

TEST_P(GpuBehaviour, MistakesAreNamedBeforeAnyDataMoves) {
  OnEachRank(GetParam(), [](RankContext& context) {
    ProcessGroup& group = context.group();
    const Numbers numbers(10, 7);
    std::vector<int> host(10, 7);
    EXPECT_THAT(group.AllReduce(Buffer::OnGpu(0, host.data(), 10)),
                Fails(kBadArgument, "on no GPU"));
    ExpectWorking(context);
    EXPECT_THAT(group.AllReduce(Buffer::OnGpu<int>(1, nullptr, 0)),
                Fails(kBadArgument, "on GPU 1, but this group drives GPU 0"));

    EXPECT_THAT(group.AllReduce(numbers.buffer().Slice(0, context.rank() == 1 ? 9 : 10)),
                Fails(kRanksDisagree, "disagree on the count"));
    EXPECT_THAT(numbers.Read(), Each(7));

    // To the host backend it is all the same where a rank keeps its data.
    context.Configure();
    const absl::Status mixed =
        group.AllReduce(context.rank() == 0 ? Buffer::Of(host) : numbers.buffer());
    if (GetParam().nccl()) {
      EXPECT_THAT(mixed, Fails(kRanksDisagree, "has host memory"));
    } else {
      EXPECT_THAT(context.rank() == 0 ? host : numbers.Read(), Each(21)) << mixed;
    }
  });
}

TEST_P(GpuBehaviour, AMistakeInALoopIsStillNamed) {
  OnEachRank(GetParam(), [](RankContext& context) {
    for (int round = 0; round < 5; ++round) ExpectWorking(context);
    const Numbers numbers(1000, 1);
    EXPECT_THAT(
        context.group().AllReduce(numbers.buffer().Slice(0, context.rank() == 1 ? 999 : 1000)),
        Fails(kRanksDisagree, "disagree on the count"));
    context.Configure();
    ExpectWorking(context);
  });
}

// Rank 2 goes while the others are at work, and its own data is not yet ready.
TEST_P(GpuBehaviour, APeerLostInTheMiddleIsAnErrorAndNotGarbage) {
  OnEachRank(GetParam(), [](RankContext& context) {
    ExpectWorking(context);
    const Numbers numbers(100'000, 1);
    // NCCL connects for each algorithm when it first needs it, and that waits for the device.
    ASSERT_OK(context.group().AllReduce(numbers.buffer()));
    {
      Gate gate(context.gpu());
      if (context.rank() != 2) gate.Open();
      const Work work = context.group().Submit(Operation::AllReduce(numbers.buffer(gate.stream())));
      if (GetParam().nccl() && GetParam().base == Base::kWrapper) {
        ASSERT_OK(work.WaitOnStream(gate.stream()));
      }
      context.Meet();
      if (context.rank() == 2) context.group().Abort("died");
      gate.Open();
      EXPECT_THAT(work.Wait(),
                  context.rank() == 2 ? Fails(kAborted, "died") : Fails(kPeerLost, ""));
    }
    context.Configure();
    ExpectWorking(context);
  });
}

TEST_P(GpuBehaviour, RebuildsLeaveNothingBehind) {
  OnEachRank(GetParam(), [](RankContext& context) {
    const auto rebuild = [&context] {
      context.Configure();
      ExpectWorking(context);
      const Numbers numbers(1000, 1);
      ASSERT_OK(context.group().AllReduce(numbers.buffer(), ReduceOp::kBitXor));
      // The children of a Baby group hold memory too, so all are to be in the same state.
      const int children = GetParam().base == Base::kBaby ? 2 : 0;
      Eventually("the spare", [=] { return Census::Take().children == children; });
      context.Meet();
    };
    rebuild();
    const Census census = Census::Take();
    const size_t free = FreeBytes(context.gpu());
    for (int i = 0; i < 5; ++i) rebuild();
    ExpectNoMoreThan(census);
    // A spare takes its context at a time of its own, so the GPU's total says nothing there.
    if (GetParam().base == Base::kWrapper) {
      EXPECT_GE(FreeBytes(context.gpu()) + (8 << 20), free);
    }
  });
}

}  // namespace
}  // namespace stayline::test
