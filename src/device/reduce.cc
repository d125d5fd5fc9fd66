// Highway compiles the first part of this file once for each instruction set.

#include "device/reduce.h"

#include <array>
#include <cstring>
#include <type_traits>

#include "device/dispatch.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/reduce.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stayline::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Inputs = std::span<const std::byte* const>;

// For the few integer operations that have no vector instruction.
template <typename D, typename V, typename Function>
HWY_INLINE V LaneByLane(D d, V a, V b, Function function) {
  using T = hn::TFromD<D>;
  std::array<T, hn::MaxLanes(D())> left;
  std::array<T, hn::MaxLanes(D())> right;
  hn::StoreU(a, d, left.data());
  hn::StoreU(b, d, right.data());
  for (size_t i = 0; i < hn::Lanes(d); ++i) left[i] = static_cast<T>(function(left[i], right[i]));
  return hn::LoadU(d, left.data());
}

template <ReduceOp kOp, typename D, typename V>
HWY_INLINE V Combine(D d, V a, V b) {
  using T = hn::TFromD<D>;
  constexpr bool kFloat = std::is_floating_point_v<T>;
  if constexpr (kOp == ReduceOp::kSum) {
    return hn::Add(a, b);
  } else if constexpr (kOp == ReduceOp::kProduct && kFloat) {
    return hn::Mul(a, b);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return LaneByLane(d, a, b,
                      [](T x, T y) { return static_cast<uint64_t>(x) * static_cast<uint64_t>(y); });
  } else if constexpr (kFloat) {
    // Instruction sets disagree on NaN and on signed zeros, so spell the choice out.
    const auto b_wins = kOp == ReduceOp::kMin ? hn::Lt(b, a) : hn::Lt(a, b);
    return hn::IfThenElse(hn::Or(b_wins, hn::IsNaN(b)), b, a);
  } else {
    return kOp == ReduceOp::kMin ? hn::Min(a, b) : hn::Max(a, b);
  }
}

template <typename D, typename V>
HWY_INLINE V Quotient(D d, V sum, int64_t divisor) {
  using T = hn::TFromD<D>;
  if constexpr (std::is_floating_point_v<T>) {
    return hn::Div(sum, hn::Set(d, static_cast<T>(divisor)));
  } else {
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    return LaneByLane(d, sum, sum, [divisor](T x, T) { return x / static_cast<Wide>(divisor); });
  }
}

// Loads one vector, or with kPartial only its first `bytes` bytes.
template <bool kPartial, typename D>
HWY_INLINE auto LoadLanes(D d, const std::byte* from, size_t bytes) {
  using T = hn::TFromD<D>;
  std::array<T, hn::MaxLanes(D())> lanes = {};
  std::memcpy(lanes.data(), from, kPartial ? bytes : hn::Lanes(d) * sizeof(T));
  return hn::LoadU(d, lanes.data());
}

// Reduces the vector at byte `offset` of all inputs, in a register.
template <ReduceOp kOp, bool kPartial, typename D>
HWY_INLINE void FoldVector(D d, Inputs inputs, int64_t divisor, std::byte* output, size_t offset,
                           size_t bytes) {
  using T = hn::TFromD<D>;
  auto result = LoadLanes<kPartial>(d, inputs[0] + offset, bytes);
  for (const std::byte* input : inputs.subspan(1)) {
    result = Combine<kOp>(d, result, LoadLanes<kPartial>(d, input + offset, bytes));
  }
  if (kOp == ReduceOp::kSum && divisor != 1) result = Quotient(d, result, divisor);
  std::array<T, hn::MaxLanes(D())> lanes;
  hn::StoreU(result, d, lanes.data());
  std::memcpy(output + offset, lanes.data(), kPartial ? bytes : hn::Lanes(d) * sizeof(T));
}

template <ReduceOp kOp, typename T>
void Fold(Inputs inputs, int64_t divisor, const Buffer& output) {
  const hn::ScalableTag<T> d;
  const size_t stride = hn::Lanes(d) * sizeof(T);
  const size_t bytes = output.count * sizeof(T);
  auto* const out = static_cast<std::byte*>(output.data);
  size_t offset = 0;
  for (; offset + stride <= bytes; offset += stride) {
    FoldVector<kOp, false>(d, inputs, divisor, out, offset, stride);
  }
  if (offset < bytes) FoldVector<kOp, true>(d, inputs, divisor, out, offset, bytes - offset);
}

void FoldAny(Inputs inputs, ReduceOp op, int64_t divisor, const Buffer& output) {
  WithElementType(output.dtype, [&]<typename T>(std::type_identity<T>) {
    switch (op) {
      case ReduceOp::kSum:
      case ReduceOp::kAvg:
        return Fold<ReduceOp::kSum, T>(inputs, divisor, output);
      case ReduceOp::kProduct:
        return Fold<ReduceOp::kProduct, T>(inputs, divisor, output);
      case ReduceOp::kMin:
        return Fold<ReduceOp::kMin, T>(inputs, divisor, output);
      case ReduceOp::kMax:
        return Fold<ReduceOp::kMax, T>(inputs, divisor, output);
    }
  });
}

}  // namespace
}  // namespace stayline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stayline {

HWY_EXPORT(FoldAny);

void Reduce(std::span<const std::byte* const> inputs, ReduceOp op, const Buffer& output) {
  const int64_t divisor = op == ReduceOp::kAvg ? std::ssize(inputs) : 1;
  HWY_DYNAMIC_DISPATCH(FoldAny)(inputs, op, divisor, output);
}

void Divide(const Buffer& buffer, int64_t divisor) {
  const auto* input = static_cast<const std::byte*>(buffer.data);
  if (divisor != 1) HWY_DYNAMIC_DISPATCH(FoldAny)({&input, 1}, ReduceOp::kSum, divisor, buffer);
}

}  // namespace stayline
#endif
