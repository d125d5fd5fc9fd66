// The arithmetic, on every instruction set that this processor can run.

#include "device/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "hwy/targets.h"

#include "device/checksum.h"
#include "device/quantize.h"
#include "tests/support/matchers.h"
#include "tests/support/reference.h"

namespace stayline::test {
namespace {

class Arithmetic : public testing::TestWithParam<int64_t> {
 protected:
  Arithmetic() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~Arithmetic() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(, Arithmetic, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

// Reduces copies that lie one byte off their alignment.
Tensor ReduceMisaligned(const std::vector<Operand>& operands, ReduceOp op) {
  std::vector<std::vector<std::byte>> copies;
  std::vector<Addend> addends;
  for (const Operand& operand : operands) {
    std::vector<std::byte>& copy = copies.emplace_back(operand.tensor->bytes);
    copy.insert(copy.begin(), std::byte());
    addends.push_back({copy.data() + 1, operand.weight, operand.scale});
  }
  Tensor result = Tensor::Random(operands[0].tensor->shape, 99);
  Reduce(addends, op, result.view());
  return result;
}

template <typename T>
T ReduceValues(const std::vector<T>& values, ReduceOp op) {
  std::vector<Addend> addends;
  for (const T& value : values) addends.push_back({reinterpret_cast<const std::byte*>(&value)});
  T result = {};
  Reduce(addends, op, Buffer::Of(&result, 1));
  return result;
}

// All three stages, with the quantised forms one byte off their alignment.
Tensor AverageQuantized(const std::vector<Tensor>& tensors) {
  using enum QuantizeKernel::Stage;
  const Buffer shape = tensors[0].shape;
  const size_t stride = QuantizedBytes(shape.count);
  std::vector<std::byte> forms(1 + (stride * tensors.size()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    Quantize({kPack, shape.dtype, &forms[1 + (i * stride)], tensors[i].bytes.data(), shape.count});
  }
  std::vector<std::byte> merged(1 + stride);
  Quantize({kMerge, shape.dtype, &merged[1], &forms[1], shape.count, tensors.size(), stride,
            static_cast<float>(tensors.size())});
  Tensor result = Tensor::Random(shape, 99);
  Quantize({kUnpack, shape.dtype, result.bytes.data(), &merged[1], shape.count});
  return result;
}

TEST_P(Arithmetic, QuantisesAsASerialLoopDoes) {
  for (const DType dtype : kFloatTypes) {
    for (const size_t count : {1, 127, 128, 129, 10'000}) {
      const Tensor a = Tensor::Random({.count = count, .dtype = dtype}, 1);
      const Tensor b = Tensor::Random(a.shape, 2);
      const Tensor c = Tensor::Random(a.shape, 3);
      ASSERT_EQ(AverageQuantized({a, b, c}).bytes,
                SerialQuantizedReduce({{&a}, {&b}, {&c}}, ReduceOp::kAvg).bytes)
          << count << " of " << Name(dtype);
    }
  }
}

TEST_P(Arithmetic, AQuantisedBlockThatIsNotFiniteBecomesNanAndSparesTheOthers) {
  for (const DType dtype : kFloatTypes) {
    for (const float poison : {NAN, -NAN, INFINITY, -INFINITY}) {
      std::vector<float> numbers(300, 127);
      const Tensor clean = TensorOf(numbers, dtype);
      numbers[200] = poison;
      const std::vector result = NumbersOf(AverageQuantized({clean, TensorOf(numbers, dtype)}));
      for (size_t i = 0; i < result.size(); ++i) {
        ASSERT_TRUE(i / 128 == 1 ? std::isnan(result[i]) : result[i] == 127) << Name(dtype) << i;
      }
    }
  }
}

TEST_P(Arithmetic, QuantisesAcrossTheRangeOfFloat32) {
  for (const float size : {0.0F, 1e-44F, 1e-37F, 2e-36F, 1e-20F, 1e38F}) {
    const std::vector result =
        NumbersOf(AverageQuantized({TensorOf({size, -size}, DType::kFloat32)}));
    const float expected = size < 1e-36F ? 0 : size;
    EXPECT_THAT(result,
                testing::ElementsAre(testing::FloatEq(expected), testing::FloatEq(-expected)));
  }
}

TEST_P(Arithmetic, MatchesASerialLoopForEveryTypeAndOperator) {
  for (const auto& [dtype, op, supported] : AllReductions()) {
    SCOPED_TRACE(std::string(Name(op)) + " of " + Name(dtype));
    ASSERT_EQ(CheckReduction(op, dtype, 1).code(),
              supported ? absl::StatusCode::kOk : kUnsupported);
    if (!supported) continue;
    for (const size_t count : {0, 1, 63, 64, 65, 1000}) {
      const Buffer shape = {.count = count, .dtype = dtype};
      const Tensor a = Tensor::Random(shape, 1);
      const Tensor b = Tensor::Random(shape, 2);
      const Tensor c = Tensor::Random(shape, 3);
      const Tensor d = Tensor::Random(shape, 4);
      const std::vector<Operand> all = {{&a, 2, -3}, {&b, 1, 5}, {&c, 0, 7}, {&d, 300, 1}};
      for (const int some : {1, 2, 4}) {
        const std::vector<Operand> operands(all.begin(), all.begin() + some);
        ASSERT_EQ(ReduceMisaligned(operands, op).bytes, SerialReduce(operands, op).bytes) << count;
      }
    }
  }
}

TEST_P(Arithmetic, NothingReducesToTheIdentity) {
  for (const auto& [dtype, op, supported] : AllReductions()) {
    if (!supported || op == ReduceOp::kAvg) continue;
    const Tensor some = Tensor::Random({.count = 100, .dtype = dtype}, 1);
    const Tensor nothing = ReduceMisaligned({{&some, 0}}, op);
    EXPECT_EQ(SerialReduce({{&some}, {&nothing}}, op).bytes, some.bytes)
        << Name(op) << " of " << Name(dtype);
  }
}

// Subnormals, ties, overflow and infinities all occur among these.
TEST_P(Arithmetic, EveryHalfValueRoundsToNearestEven) {
  for (const auto& [dtype, infinity] :
       {std::pair(DType::kFloat16, 0x7c00), std::pair(DType::kBFloat16, 0x7f80)}) {
    std::vector<uint16_t> bits(infinity + 1);
    std::iota(bits.begin(), bits.end(), 0);
    const auto raw = std::as_bytes(std::span(bits));
    const Tensor every = {{.count = bits.size(), .dtype = dtype}, {raw.begin(), raw.end()}};
    for (const double scale : {1.0, 0.5, -1.5, 1.001}) {
      const std::vector<Operand> scaled = {{&every, 1, scale}};
      EXPECT_TRUE(ReduceMisaligned(scaled, ReduceOp::kPremulSum).bytes ==
                  SerialReduce(scaled, ReduceOp::kPremulSum).bytes)
          << Name(dtype) << " times " << scale;
    }
  }
}

TEST_P(Arithmetic, HalvesAccumulateInFloat32) {
  // 256 + 1 + 1, and 2048 + 1 + 1: each 1 alone would be rounded away.
  EXPECT_EQ(ReduceValues<BFloat16>({{0x4380}, {0x3f80}, {0x3f80}}, ReduceOp::kSum).bits, 0x4381);
  EXPECT_EQ(ReduceValues<Float16>({{0x6800}, {0x3c00}, {0x3c00}}, ReduceOp::kSum).bits, 0x6801);
  // The sum of two 65504s does not fit, but their average does.
  EXPECT_EQ(ReduceValues<Float16>({{0x7bff}, {0x7bff}}, ReduceOp::kAvg).bits, 0x7bff);
}

TEST_P(Arithmetic, NanPropagatesFromAnyRank) {
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kSum}) {
    for (int position = 0; position < 3; ++position) {
      const auto with = [position]<typename T>(T plain, T nan) {
        std::vector<T> values(3, plain);
        values[position] = nan;
        return values;
      };
      EXPECT_TRUE(std::isnan(ReduceValues(with(1.0F, std::nanf("")), op)));
      EXPECT_TRUE(std::isnan(ReduceValues(with(1.0, std::nan("")), op)));
      EXPECT_GT(ReduceValues(with(Float16{0x3c00}, Float16{0xffff}), op).bits & 0x7fff, 0x7c00);
      EXPECT_GT(ReduceValues(with(BFloat16{0x3f80}, BFloat16{0xffff}), op).bits & 0x7fff, 0x7f80);
    }
  }
}

TEST_P(Arithmetic, AnIntegerAverageTruncatesTowardsZero) {
  EXPECT_EQ(ReduceValues<int>({3, 4}, ReduceOp::kAvg), 3);
  EXPECT_EQ(ReduceValues<int>({-3, -4}, ReduceOp::kAvg), -3);
  EXPECT_THAT(CheckReduction(ReduceOp::kPremulSum, DType::kInt32, 0.5),
              Fails(kUnsupported, "whole scale"));
}

TEST(Checksum, SeesEveryBitAndEveryPlace) {
  std::vector<uint8_t> bytes(203);
  std::set<uint64_t> seen = {Must(Checksum(Buffer::Of(bytes))),
                             Must(Checksum(Buffer::Of(bytes.data(), bytes.size() - 1)))};
  for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    bytes[bit / 8] = static_cast<uint8_t>(1 << (bit % 8));
    seen.insert(Must(Checksum(Buffer::Of(bytes))));
    bytes[bit / 8] = 0;
  }
  EXPECT_EQ(seen.size(), 2 + (8 * bytes.size()));
}

}  // namespace
}  // namespace stayline::test
