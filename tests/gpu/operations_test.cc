// The conformance suite's scenarios on GPU buffers, against the same serial reference.

#include <cmath>
#include <list>

#include "absl/strings/str_cat.h"

#include "device/checksum.h"
#include "tests/conformance/scenario.h"
#include "tests/gpu/ranks.h"
#include "tests/support/mirror.h"

namespace stayline::test {
namespace {

using enum OpKind;

class GpuOperations : public testing::TestWithParam<Flavor> {
  void SetUp() override { SKIP_WITHOUT_GPU(); }
};

INSTANTIATE_TEST_SUITE_P(, GpuOperations, AllFlavors(), NameOfFlavor);

// Runs scenarios with all of their memory on the GPU.
class Runner {
 public:
  // On a Baby group, some ranks stage a scenario and the others do not.
  Runner(RankContext& context, size_t bytes)
      : context_(context), blocks_{context.Allocate(bytes, false), context.Allocate(bytes, true)} {}

  // All are in flight at once; or one after another, if `blocking`.
  void ExpectRight(const std::vector<Setting>& settings, bool blocking) {
    used_ = 0;
    std::list<Run> runs;
    for (Setting setting : settings) {
      setting.coarse = true;
      Load(runs.emplace_back(Run{Scenario(setting).Prepare(context_.rank())}));
    }
    for (Run& run : runs) {
      for (Operation& operation : run.attempt.operations) {
        operation.blocking = blocking;
        run.works.push_back(context_.group().Submit(operation));
      }
      if (blocking) run.works.push_back(All(run.works));
    }
    for (size_t index = 0; const Run& run : runs) {
      ASSERT_OK(All(run.works).Wait());
      for (const Mirror& mirror : run.mirrors) mirror.Download();
      ASSERT_TRUE(run.attempt.IsRight()) << "scenario " << index;
      ++index;
    }
  }

 private:
  struct Run {
    Scenario::Attempt attempt;
    std::vector<Mirror> mirrors = {};
    std::vector<Work> works = {};
  };

  static Work All(const std::vector<Work>& works) {
    absl::Status result;
    for (const Work& work : works) result.Update(work.Wait());
    return Work(result);
  }

  void Load(Run& run) {
    std::byte* const block = blocks_.at((loaded_++ % 4) > context_.rank() ? 1 : 0).get();
    run.attempt.Relocate([&](MutableBytes region) {
      std::byte* place = block + std::exchange(used_, (used_ + region.size() + 15) / 16 * 16);
      return run.mirrors.emplace_back(Buffer::Of(region), place).twin();
    });
  }

  RankContext& context_;
  const std::array<Gpu::Memory, 2> blocks_;
  size_t used_ = 0;
  int loaded_ = 0;
};

TEST_P(GpuOperations, MatchTheReference) {
  OnEachRank(GetParam(), [](RankContext& context) {
    Runner runner(context, 16 << 20);
    for (const int size : {3, 2, 1}) {
      if (size < 3 && !context.Configure(size)) continue;
      for (const Case& one : kCases) {
        SCOPED_TRACE(absl::StrCat(one.name, " on ", size, " ranks"));
        std::vector<Setting> settings;
        for (const size_t count : {0, 1, 7, 8193}) {
          for (const bool in_place : {false, true}) {
            settings.push_back(
                {one.kind, one.layout, size, count, TypeFor(one.kind), ReduceOp::kSum, in_place});
          }
        }
        runner.ExpectRight(settings, false);
        if (size == 3) runner.ExpectRight(settings, true);
      }
    }
  });
}

TEST_P(GpuOperations, TakeEveryTypeAndOperator) {
  OnEachRank(GetParam(), [](RankContext& context) {
    Runner runner(context, 1 << 20);
    for (const int size : {3, 1}) {
      if (size < 3 && !context.Configure(size)) continue;
      for (const auto& [dtype, op, supported] : AllReductions()) {
        SCOPED_TRACE(absl::StrCat(Name(op), " of ", Name(dtype), " on ", size, " ranks"));
        if (!supported) {
          EXPECT_THAT(
              context.group().AllReduce({.dtype = dtype, .device = {Device::Kind::kCuda}}, op),
              Fails(kUnsupported, "has no meaning"));
          continue;
        }
        const Buffer type = {.dtype = dtype};
        runner.ExpectRight({{kAllReduce, Layout::kSingle, size, 1031, type, op, true},
                            {kReduce, Layout::kSingle, size, 37, type, op},
                            {kReduceScatter, Layout::kSingle, size, 37, type, op, true},
                            {kReduceScatter, Layout::kSplit, size, 37, type, op}},
                           false);
      }
    }
  });
}

// Each takes more than one slice, or more than one round of folding.
TEST_P(GpuOperations, LargerThanAnyWindow) {
  const size_t count = GetParam().nccl() ? 9'000'001 : 300'007;
  OnEachRank(GetParam(), [count](RankContext& context) {
    Runner runner(context, 16 * count);
    const Buffer floats = TypeFor(kAllReduce);
    const Buffer raw = TypeFor(kSend);
    const std::vector<Setting> settings = {
        {kAllReduce, Layout::kSingle, 3, count, floats, ReduceOp::kAvg},
        {kReduce, Layout::kSingle, 3, count, {.dtype = DType::kInt16}, ReduceOp::kMax, true},
        {kReduceScatter, Layout::kSplit, 3, count / 6, floats},
        {kAllGather, Layout::kSingle, 3, count / 3, raw},
        {kAllToAll, Layout::kSingle, 3, count / 3, raw, ReduceOp::kSum, true},
        {kGather, Layout::kUnevenList, 3, count / 5, raw},
        {kSend, Layout::kSingle, 3, count / 3, raw}};
    for (const Setting& setting : settings) {
      SCOPED_TRACE(Name(setting.kind));
      runner.ExpectRight({setting}, false);
    }
  });
}

TEST_P(GpuOperations, QuantiseToTheSameBitsAsTheHost) {
  const size_t several_rounds = GetParam().nccl() ? 16'500'001 : 300'007;
  OnEachRank(GetParam(), [several_rounds](RankContext& context) {
    const auto average = [&context](Tensor own) {
      const Mirror mirror(own.view());
      Operation operation = Operation::QuantizedAllReduce(mirror.twin(), ReduceOp::kAvg);
      operation.weight = std::array{2, 0, 3}.at(context.rank());
      EXPECT_OK(context.group().Run(operation));
      mirror.Download();
      return own;
    };
    std::vector<Buffer> shapes = {{.count = several_rounds}};
    for (const DType dtype : kFloatTypes) {
      for (const size_t count : {0, 1, 1031}) shapes.push_back({.count = count, .dtype = dtype});
    }
    for (const Buffer& shape : shapes) {
      const Tensor first = Tensor::Random(shape, 1);
      const Tensor last = Tensor::Random(shape, 2);
      EXPECT_TRUE(average(context.rank() == 0 ? first : last).bytes ==
                  SerialQuantizedReduce({{&first, 2}, {&last, 3}}, ReduceOp::kAvg).bytes)
          << ShapeOf(shape);
    }
    for (const float poison : {NAN, -INFINITY}) {
      std::vector<float> numbers(300, 0);
      if (context.rank() == 2) numbers[200] = poison;
      numbers = NumbersOf(average(TensorOf(numbers, DType::kFloat32)));
      EXPECT_THAT(std::span(numbers).subspan(128, 128), testing::Each(testing::IsNan()));
      EXPECT_EQ(std::ranges::count(numbers, 0), 300 - 128);
    }
  });
}

TEST_P(GpuOperations, GiveTheHostsAnswersWhereNcclsDiffer) {
  OnEachRank(GetParam(), [](RankContext& context) {
    const auto reduce = [&context](const std::array<float, 3>& values, DType dtype, ReduceOp op) {
      Tensor own = TensorOf(std::vector(5, values.at(context.rank())), dtype);
      const Mirror mirror(own.view());
      EXPECT_OK(context.group().AllReduce(mirror.twin(), op));
      mirror.Download();
      return NumbersOf(own);
    };
    // Thrice, since a collective that repeats takes another path.
    for (int round = 0; round < 3; ++round) {
      EXPECT_THAT(reduce({60000, 60000, 60000}, DType::kFloat16, ReduceOp::kAvg),
                  testing::Each(60000));
      EXPECT_THAT(reduce({0x1p-24, 0x1p-24, 0x1p-24}, DType::kFloat16, ReduceOp::kAvg),
                  testing::Each(0x1p-24));
      for (const DType dtype : kFloatTypes) {
        EXPECT_THAT(reduce({1, NAN, 3}, dtype, ReduceOp::kMin), testing::Each(testing::IsNan()));
        EXPECT_THAT(reduce({NAN, 2, 3}, dtype, ReduceOp::kMax), testing::Each(testing::IsNan()));
      }
    }
  });
}

// Averages three parts, each at its owner, and gathers them again; and averages a fourth.
void ExpectAverages(RankContext& context, const std::array<int, 3>& weights, bool scattered) {
  // Where each rank's part lies, among the three.
  const std::array<size_t, 3> places = {scattered ? 200U : 0U, 100, scattered ? 0U : 200U};
  std::vector<float> values(800, static_cast<float>(context.rank() + 1));
  float sum = 0;
  for (int rank = 0; rank < 3; ++rank) {
    std::fill_n(&values[places.at(rank)], 100, (context.rank() + 1) << rank);
    if (weights.at(rank) > 0) sum += static_cast<float>(rank + 1);
  }
  const Mirror mirror(Buffer::Of(values));
  const auto parts = [&](size_t first) {
    std::vector<Buffer> three;
    for (const size_t place : places) three.push_back(mirror.twin().Slice(first + place, 100));
    return three;
  };
  const Buffer own = mirror.twin().Slice(300, 100);
  Operation batch =
      Operation::Batch({Operation::ReduceScatter(parts(0), own, ReduceOp::kAvg),
                        Operation::AllGather(own, parts(400)),
                        Operation::AllReduce(mirror.twin().Slice(700, 100), ReduceOp::kAvg)});
  for (Operation& member : batch.batch) member.weight = weights.at(context.rank());
  ASSERT_OK(context.group().Run(batch));
  mirror.Download();
  const float mean = sum / static_cast<float>(weights[0] + weights[1] + weights[2]);
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_THAT(std::span(values).subspan(400 + places.at(rank), 100),
                testing::Each(mean * static_cast<float>(1 << rank)));
  }
  EXPECT_THAT(std::span(values).last(100), testing::Each(mean));
}

// NCCL launches these before the ranks have compared them, so each has to cope with what only it
// knows: its weight, and how its buffers lie.
TEST_P(GpuOperations, ThatRepeatMayChangeTheirWeightsAndLayouts) {
  OnEachRank(GetParam(), [](RankContext& context) {
    for (int round = 0; round < 3; ++round) ExpectAverages(context, {1, 1, 1}, false);
    for (int round = 1; round <= 6; ++round) {
      SCOPED_TRACE(round);
      std::array weights = {0, round, 7};
      std::ranges::rotate(weights, weights.begin() + (round % 3));
      ExpectAverages(context, weights, (round + context.rank()) % 2 == 0);
    }
  });
}

TEST(GpuChecksum, IsTheHosts) {
  SKIP_WITHOUT_GPU();
  Tensor tensor = Tensor::Random({.count = 300'007, .dtype = DType::kUint8}, 1);
  const Mirror mirror(tensor.view());
  std::vector<Buffer> on_host;
  std::vector<Buffer> on_gpu;
  for (size_t i = 0; i < 1100; ++i) {
    const size_t count = i < 1090 ? i : 299'000 - i;
    on_host.push_back(tensor.view().Slice(i % 11, count));
    on_gpu.push_back(mirror.twin().Slice(i % 11, count));
  }
  EXPECT_EQ(Must(Checksums(on_gpu)), Must(Checksums(on_host)));
}

TEST_P(GpuOperations, ARankWithoutWeightAddsTheIdentity) {
  OnEachRank(GetParam(), [](RankContext& context) {
    struct Expected {
      ReduceOp op;
      float of_two;
      float of_none;
    };
    for (const Expected expected :
         {Expected{ReduceOp::kAvg, 4, 0}, Expected{ReduceOp::kMin, 6, INFINITY},
          Expected{ReduceOp::kProduct, 84, 1}}) {
      for (const int weight : {std::array{2, 0, 3}.at(context.rank()), -1}) {
        const float own = std::array{6.0F, std::nanf(""), 14.0F}.at(context.rank());
        std::vector<float> input(300, own);
        std::vector<float> output(700, -1);
        const Mirror in(Buffer::Of(input));
        const Mirror out(Buffer::Of(output));
        Operation batch = Operation::Batch(
            {Operation::AllReduce(in.twin(), out.twin().Slice(0, 300), expected.op),
             Operation::ReduceScatter(in.twin(), out.twin().Slice(300, 100), expected.op),
             Operation::Reduce(in.twin(), out.twin().Slice(400, 300), Rank(1), expected.op)});
        for (Operation& member : batch.batch) member.weight = std::max(weight, 0);
        ASSERT_OK(context.group().Run(batch));
        in.Download();
        out.Download();
        EXPECT_THAT(input, testing::Each(testing::NanSensitiveFloatEq(own)));
        EXPECT_EQ(std::ranges::count(output, weight < 0 ? expected.of_none : expected.of_two),
                  context.rank() == 1 ? 700 : 400)
            << Name(expected.op);
      }
    }
  });
}

}  // namespace
}  // namespace stayline::test
