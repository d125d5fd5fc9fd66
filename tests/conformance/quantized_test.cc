// The quantised all-reduce: its bits, its error, and what it sends.

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cmath>
#include <filesystem>

#include "device/memory.h"
#include "tests/conformance/team.h"
#include "tests/support/reference.h"

namespace stayline::test {
namespace {

// Each rank's result, which is the same.
Tensor ReduceQuantizedOn(Team& team, const std::vector<Operand>& operands, ReduceOp op) {
  std::vector<Tensor> results;
  for (const Operand& operand : operands) results.push_back(*operand.tensor);
  EXPECT_TRUE(team.Run([&](ProcessGroup& group, int rank) {
    Operation operation = Operation::QuantizedAllReduce(results[rank].view(), op);
    operation.weight = operands[rank].weight;
    EXPECT_OK(team.Result(group, group.Submit(operation)));
  }));
  for (const Tensor& result : results) EXPECT_TRUE(result.bytes == results[0].bytes);
  return results[0];
}

void ExpectSerialBits(Team& team, int size, const Buffer& shape, ReduceOp op) {
  std::vector<Tensor> tensors;
  std::vector<Operand> operands;
  tensors.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    operands.push_back({&tensors.emplace_back(Tensor::Random(shape, rank)), (rank + 2) % 4});
  }
  EXPECT_TRUE(ReduceQuantizedOn(team, operands, op).bytes ==
              SerialQuantizedReduce(operands, op).bytes)
      << Name(op) << " of " << ShapeOf(shape) << " on " << size << " ranks";
}

class Quantized : public testing::TestWithParam<Variant> {};

INSTANTIATE_TEST_SUITE_P(, Quantized, testing::ValuesIn(kPluralVariants),
                         [](const auto& variant) { return Name(variant.param); });

TEST_P(Quantized, GivesAllRanksTheBitsOfTheReference) {
  for (const int size : {2, 3, 7}) {
    Team team(GetParam(), size, kWirings.at(size % 3));
    for (const DType dtype : kFloatTypes) {
      for (const size_t count : {0, 1, 128, 129, 1021}) {
        ExpectSerialBits(team, size, {.count = count, .dtype = dtype}, ReduceOp::kAvg);
      }
    }
    ExpectSerialBits(team, size, {.count = size == 3 ? 300'007U : 5U}, ReduceOp::kSum);
  }
}

TEST(QuantizedLarge, TakesSeveralRounds) {
  Team team(Variant::kWrapper, 3, Wiring::kMixed);
  ExpectSerialBits(team, 3, {.count = 8'500'001}, ReduceOp::kAvg);
}

TEST(QuantizedError, IsWithinTheStatedBoundOfEachBlock) {
  constexpr size_t kCount = 128 * 400;
  std::vector<Tensor> tensors;
  std::vector<double> exact(kCount);
  std::vector<double> bounds(kCount / 128);
  for (int rank = 0; rank < 3; ++rank) {
    std::vector<float> numbers = NumbersOf(Tensor::Random({.count = kCount}, rank));
    for (size_t block = 0; block < bounds.size(); ++block) {
      double most = 0;
      for (size_t i = block * 128; i < (block + 1) * 128; ++i) {
        numbers[i] = std::ldexp(numbers[i], static_cast<int>((block * (rank + 1)) % 100) - 50);
        most = std::max<double>(most, std::abs(numbers[i]));
        exact[i] += numbers[i];
      }
      bounds[block] += most / 127;
    }
    tensors.push_back(TensorOf(numbers, DType::kFloat32));
  }
  Team team(Variant::kWrapper, 3, Wiring::kSharedMemory);
  const std::vector result = NumbersOf(
      ReduceQuantizedOn(team, {{tensors.data()}, {&tensors[1]}, {&tensors[2]}}, ReduceOp::kSum));
  double worst = 0;
  for (size_t i = 0; i < kCount; ++i) {
    worst = std::max(worst, std::abs(result[i] - exact[i]) / bounds[i / 128]);
  }
  EXPECT_LE(worst, 1);
  EXPECT_GT(worst, 0.5) << "the bound is meant to be tight";
}

TEST(QuantizedError, IsNoneForARankAlone) {
  const Tensor own = Tensor::Random({.count = 1000}, 1);
  for (const Variant variant : {Variant::kWrapper, Variant::kDummy}) {
    Team team(variant, 1, Wiring::kTcp);
    EXPECT_EQ(ReduceQuantizedOn(team, {{&own}}, ReduceOp::kSum).bytes, own.bytes);
  }
}

uint64_t TcpBytesReceived() {
  uint64_t total = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    tcp_info info = {};
    socklen_t size = sizeof(info);
    if (getsockopt(std::stoi(entry.path().filename()), IPPROTO_TCP, TCP_INFO, &info, &size) == 0) {
      total += info.tcpi_bytes_received;
    }
  }
  return total;
}

TEST(QuantizedTraffic, IsUnderTwoSeventhsOfThatOfFloat32) {
  for (const int size : {2, 5}) {
    Team team(Variant::kWrapper, size, Wiring::kTcp);
    const auto bytes_for = [&team](size_t count, bool quantized) {
      EXPECT_TRUE(team.Run([](ProcessGroup& group, int) { EXPECT_OK(group.Barrier()); }));
      const uint64_t before = TcpBytesReceived();
      EXPECT_TRUE(team.Run([&](ProcessGroup& group, int) {
        std::vector<float> numbers(count, 1);
        Operation operation = Operation::AllReduce(Buffer::Of(numbers));
        operation.quantized = quantized;
        EXPECT_OK(group.Run(operation));
      }));
      return static_cast<double>(TcpBytesReceived() - before);
    };
    for (const size_t count : {2000, 300'007}) {
      EXPECT_GT(bytes_for(count, false), 3.5 * bytes_for(count, true)) << count << " on " << size;
    }
  }
}

}  // namespace
}  // namespace stayline::test
