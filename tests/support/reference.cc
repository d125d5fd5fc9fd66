#include "tests/support/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <optional>
#include <random>
#include <span>
#include <type_traits>

#include "device/dispatch.h"

namespace stayline::test {
namespace {

using enum ReduceOp;

// Rounds to `digits` significant bits, ties to even, with no step finer than 2^`finest`.
float RoundTo(float value, int digits, int finest) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int step = std::max(std::ilogb(value) - digits + 1, finest);
  return static_cast<float>(std::ldexp(std::nearbyint(std::ldexp(double{value}, -step)), step));
}

template <typename T>
T Widen(T value) {
  return value;
}
float Widen(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }
float Widen(Float16 value) {
  const int exponent = (value.bits >> 10) & 31;
  const auto fraction = static_cast<float>(value.bits & 1023);
  float size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return value.bits >> 15 != 0 ? -size : size;
}

template <typename T>
T Narrow(decltype(Widen(T())) value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(std::bit_cast<uint32_t>(RoundTo(value, 8, -133)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const float size = std::abs(RoundTo(value, 11, -24));
    int bits = std::isnan(size) ? 0x7e00 : 0x7c00;
    if (size <= 65504) {
      const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
      bits = ((exponent + 14) << 10) + static_cast<int>(std::ldexp(size, 10 - exponent));
    }
    return {static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0))};
  } else {
    return value;
  }
}

template <typename T>
T Combine(T a, T b, ReduceOp op) {
  if (op == kMin || op == kMax) {
    if (std::isnan(b)) return b;
    return op == kMin ? std::min(a, b) : std::max(a, b);
  }
  if constexpr (std::is_floating_point_v<T>) {
    return op == kProduct ? a * b : a + b;
  } else {
    const auto x = static_cast<uint64_t>(int64_t{0} + a);
    const auto y = static_cast<uint64_t>(int64_t{0} + b);
    if (op == kBitAnd) return static_cast<T>(x & y);
    if (op == kBitOr) return static_cast<T>(x | y);
    if (op == kBitXor) return static_cast<T>(x ^ y);
    return static_cast<T>(op == kProduct ? x * y : x + y);
  }
}

template <typename T>
T ReduceElement(const std::vector<Operand>& operands, ReduceOp op, size_t index) {
  using Wide = decltype(Widen(T()));
  using Whole = std::conditional_t<std::is_unsigned_v<Wide>, uint64_t, int64_t>;
  std::optional<Wide> result;
  Whole weight = 0;
  for (const Operand& operand : operands) {
    if (operand.weight == 0) continue;
    weight += operand.weight;
    Wide value = Widen(reinterpret_cast<const T*>(operand.tensor->bytes.data())[index]);
    if (op == kPremulSum) {
      const Wide scale = std::is_integral_v<Wide> ? static_cast<Wide>(std::llround(operand.scale))
                                                  : static_cast<Wide>(operand.scale);
      value = Combine(value, scale, kProduct);
    }
    result = result.has_value() ? Combine(*result, value, op) : value;
  }
  if (op != kAvg) return Narrow<T>(*result);
  if constexpr (std::is_integral_v<Wide>) {
    return static_cast<T>(*result / weight);
  } else {
    return Narrow<T>(*result / static_cast<Wide>(weight));
  }
}

std::byte ReduceTruths(const std::vector<Operand>& operands, ReduceOp op, size_t index) {
  int voters = 0;
  int truths = 0;
  for (const Operand& operand : operands) {
    voters += operand.weight > 0 ? 1 : 0;
    truths += operand.weight > 0 ? static_cast<int>(operand.tensor->bytes[index]) : 0;
  }
  if (op == kBitXor) return static_cast<std::byte>(truths % 2);
  return static_cast<std::byte>(op == kSum || op == kMax || op == kBitOr ? truths > 0
                                                                         : truths == voters);
}

// Each number becomes the nearest of 255 levels that span its block of 128.
std::vector<float> Coarsen(std::vector<float> numbers) {
  for (size_t first = 0; first < numbers.size(); first += 128) {
    const auto block =
        std::span(numbers).subspan(first, std::min<size_t>(128, numbers.size() - first));
    float most = 0;
    for (const float number : block) most = std::max(most, std::abs(number));
    for (float& number : block) {
      const long level = most == 0 ? 0 : std::lrint(number * (127 / most));
      number = static_cast<float>(level) * (most / 127);
    }
  }
  return numbers;
}

}  // namespace

Tensor Tensor::Random(const Buffer& shape, uint64_t seed, bool coarse) {
  Tensor tensor = {shape, std::vector<std::byte>(shape.bytes())};
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < shape.bytes(); i += 8) {
    const uint64_t bits = random() & (shape.dtype == DType::kBool ? 0x0101010101010101 : ~0ULL);
    std::memcpy(&tensor.bytes[i], &bits, std::min<size_t>(8, shape.bytes() - i));
  }
  WithElementType(shape.dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (!std::is_integral_v<T>) {
      std::generate_n(reinterpret_cast<T*>(tensor.bytes.data()), shape.count, [&] {
        const auto bits = static_cast<int64_t>(random());
        return Narrow<T>(static_cast<decltype(Widen(T()))>(coarse ? (bits >> 60) | 1 : bits) *
                         (coarse ? 0.25F : 0x1p-62F));
      });
    }
  });
  return tensor;
}

Tensor SerialReduce(const std::vector<Operand>& operands, ReduceOp op) {
  Tensor result = *operands[0].tensor;
  const Buffer& shape = result.shape;
  for (size_t i = 0; shape.dtype == DType::kBool && i < shape.count; ++i) {
    result.bytes[i] = ReduceTruths(operands, op, i);
  }
  WithElementType(shape.dtype, [&]<typename T>(std::type_identity<T>) {
    for (size_t i = 0; i < shape.count; ++i) {
      reinterpret_cast<T*>(result.bytes.data())[i] = ReduceElement<T>(operands, op, i);
    }
  });
  return result;
}

Tensor SerialQuantizedReduce(const std::vector<Operand>& operands, ReduceOp op) {
  const Buffer& shape = operands[0].tensor->shape;
  std::vector<float> sums(shape.count);
  int64_t total_weight = 0;
  for (const Operand& operand : operands) {
    if (operand.weight == 0) continue;
    std::ranges::transform(sums, Coarsen(NumbersOf(*operand.tensor)), sums.begin(), std::plus());
    total_weight += operand.weight;
  }
  for (float& sum : sums) sum /= static_cast<float>(op == kAvg ? total_weight : 1);
  return TensorOf(Coarsen(sums), shape.dtype);
}

std::vector<float> NumbersOf(const Tensor& tensor) {
  std::vector<float> numbers(tensor.shape.count);
  WithElementType(tensor.shape.dtype, [&]<typename T>(std::type_identity<T>) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = static_cast<float>(Widen(reinterpret_cast<const T*>(tensor.bytes.data())[i]));
    }
  });
  return numbers;
}

Tensor TensorOf(const std::vector<float>& numbers, DType dtype) {
  const Buffer shape = {.count = numbers.size(), .dtype = dtype};
  Tensor tensor = {shape, std::vector<std::byte>(shape.bytes())};
  WithElementType(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (!std::is_integral_v<T>) {
      std::ranges::transform(numbers, reinterpret_cast<T*>(tensor.bytes.data()), Narrow<T>);
    }
  });
  return tensor;
}

std::vector<Reduction> AllReductions() {
  using enum DType;
  std::vector<Reduction> all;
  for (const ReduceOp op :
       {kSum, kAvg, kProduct, kMin, kMax, kBitAnd, kBitOr, kBitXor, kPremulSum}) {
    for (const DType dtype : kFloatTypes) {
      all.push_back({dtype, op, op != kBitAnd && op != kBitOr && op != kBitXor});
    }
    for (const DType dtype : {kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64, kUint64}) {
      all.push_back({dtype, op, true});
    }
    all.push_back({kBool, op, op != kAvg && op != kPremulSum});
    all.push_back({kRaw, op, false});
  }
  return all;
}

}  // namespace stayline::test
