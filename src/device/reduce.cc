#include "device/reduce.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "absl/container/inlined_vector.h"

#include "base/status.h"
#include "device/dispatch.h"
#include "device/fold.h"

namespace stayline {
namespace {

template <typename T>
struct Extremes {
  T one;
  T highest;
  T lowest;
};

template <typename T>
Extremes<T> ExtremesOf() {
  using Limits = std::numeric_limits<T>;
  if constexpr (std::is_same_v<T, Float16>) {
    return {{0x3c00}, {0x7c00}, {0xfc00}};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {{0x3f80}, {0x7f80}, {0xff80}};
  } else if constexpr (Limits::has_infinity) {
    return {1, Limits::infinity(), -Limits::infinity()};
  } else {
    return {1, Limits::max(), Limits::lowest()};
  }
}

// The result of reducing nothing.
void FillIdentity(const Buffer& buffer, ReduceOp op) {
  WithElementType(buffer.dtype, [&]<typename T>(std::type_identity<T>) {
    T identity = {};
    if (op == ReduceOp::kProduct) identity = ExtremesOf<T>().one;
    if (op == ReduceOp::kMin) identity = ExtremesOf<T>().highest;
    if (op == ReduceOp::kMax) identity = ExtremesOf<T>().lowest;
    if constexpr (std::is_integral_v<T>) {
      if (op == ReduceOp::kBitAnd) identity = static_cast<T>(-1);
    }
    std::fill_n(static_cast<T*>(buffer.data), buffer.count, identity);
  });
}

}  // namespace

ReduceOp AsLogic(ReduceOp op) {
  if (op == ReduceOp::kSum || op == ReduceOp::kMax) return ReduceOp::kBitOr;
  // On 0 and 1 a product is an AND too, and its identity is a valid bool.
  return op == ReduceOp::kMin || op == ReduceOp::kBitAnd ? ReduceOp::kProduct : op;
}

absl::Status CheckReduction(ReduceOp op, DType dtype, double scale) {
  const bool scales = op == ReduceOp::kAvg || op == ReduceOp::kPremulSum;
  if (op > ReduceOp::kPremulSum || dtype == DType::kRaw || (IsBitwise(op) && IsFloat(dtype)) ||
      (scales && dtype == DType::kBool)) {
    return Error(kUnsupported, Name(op), " of ", Name(dtype), " elements has no meaning");
  }
  if (op == ReduceOp::kPremulSum && std::isnan(scale)) {
    return Error(kBadArgument, "the scale is NaN");
  }
  if (op == ReduceOp::kPremulSum && !IsFloat(dtype) &&
      (std::trunc(scale) != scale || std::abs(scale) > 0x1p53)) {
    return Error(kUnsupported, Name(op), " of ", Name(dtype), " elements needs a whole scale, not ",
                 scale);
  }
  return absl::OkStatus();
}

void Reduce(std::span<const Addend> addends, ReduceOp op, const Buffer& output) {
  Buffer numbers = output;
  if (output.dtype == DType::kBool) {
    numbers.dtype = DType::kUint8;
    op = AsLogic(op);
  }
  absl::InlinedVector<Addend, 8> counted;
  int64_t total_weight = 0;
  for (const Addend& addend : addends) {
    if (addend.weight > 0) counted.push_back(addend);
    total_weight += addend.weight;
  }
  if (counted.empty()) {
    FillIdentity(numbers, op);
  } else {
    Fold(counted, op, op == ReduceOp::kAvg ? total_weight : 1, numbers);
  }
}

void Reduce(std::span<const Addend> addends, DType from, ReduceOp op, const Buffer& output) {
  if (from == output.dtype) return Reduce(addends, op, output);
  // The float32 copies stay in the first cache.
  constexpr size_t kBlock = 1024;
  const bool widens = output.dtype == DType::kFloat32;
  const auto scratch = std::make_unique_for_overwrite<float[]>(kBlock * (addends.size() + 1));
  const auto floats = [&](size_t i) { return reinterpret_cast<std::byte*>(&scratch[kBlock * i]); };
  absl::InlinedVector<Addend, 8> block(addends.begin(), addends.end());
  for (size_t begin = 0; begin < output.count; begin += kBlock) {
    const Buffer result = output.Slice(begin, std::min(kBlock, output.count - begin));
    for (size_t i = 0; i < addends.size(); ++i) {
      const Buffer all = {const_cast<std::byte*>(addends[i].data), output.count, from};
      const Buffer part = all.Slice(begin, result.count);
      if (widens) Widen(part, floats(i));
      block[i].data = widens ? floats(i) : static_cast<const std::byte*>(part.data);
    }
    Reduce(block, op, widens ? result : Buffer{floats(0), result.count, DType::kFloat32});
    if (!widens) Narrow(floats(0), result);
  }
}

}  // namespace stayline
