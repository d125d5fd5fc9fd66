// Highway compiles the first part of this file once for each instruction set.

#include "device/fold.h"

#include <array>
#include <cstring>
#include <type_traits>

#include "device/dispatch.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/fold.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "device/formats-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stayline::HWY_NAMESPACE {
namespace {

// The arithmetic on vectors of one type of lane.
template <typename D>
struct Math {
  using T = hn::TFromD<D>;
  using V = hn::Vec<D>;
  using Lanes = std::array<T, hn::MaxLanes(D())>;
  static constexpr bool kFloat = std::is_floating_point_v<T>;

  template <ReduceOp kOp>
  static HWY_INLINE V Combine(V a, V b) {
    if constexpr (kOp == ReduceOp::kProduct) return Multiply(a, b);
    if constexpr (kOp == ReduceOp::kBitAnd) return hn::And(a, b);
    if constexpr (kOp == ReduceOp::kBitOr) return hn::Or(a, b);
    if constexpr (kOp == ReduceOp::kBitXor) return hn::Xor(a, b);
    if constexpr (kOp != ReduceOp::kMin && kOp != ReduceOp::kMax) {
      return hn::Add(a, b);
    } else if constexpr (kFloat) {
      // Instruction sets disagree on NaN and on signed zeros, so spell the choice out.
      const auto b_wins = kOp == ReduceOp::kMin ? hn::Lt(b, a) : hn::Lt(a, b);
      return hn::IfThenElse(hn::Or(b_wins, hn::IsNaN(b)), b, a);
    } else {
      return kOp == ReduceOp::kMin ? hn::Min(a, b) : hn::Max(a, b);
    }
  }

  static HWY_INLINE V Scale(V a, double scale) {
    using Whole = std::conditional_t<kFloat, double, int64_t>;
    return Multiply(a, hn::Set(D(), static_cast<T>(static_cast<Whole>(scale))));
  }

  // Integers are multiplied and divided lane by lane: not every width has an instruction.
  static HWY_INLINE V Multiply(V a, V b) {
    if constexpr (kFloat) {
      return hn::Mul(a, b);
    } else {
      Lanes left;
      Lanes right;
      hn::StoreU(a, D(), left.data());
      hn::StoreU(b, D(), right.data());
      for (size_t i = 0; i < hn::Lanes(D()); ++i) {
        left[i] = static_cast<T>(static_cast<uint64_t>(left[i]) * static_cast<uint64_t>(right[i]));
      }
      return hn::LoadU(D(), left.data());
    }
  }

  static HWY_INLINE V Divide(V a, int64_t divisor) {
    if constexpr (kFloat) {
      return hn::Div(a, hn::Set(D(), static_cast<T>(divisor)));
    } else {
      using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
      Lanes lanes;
      hn::StoreU(a, D(), lanes.data());
      for (size_t i = 0; i < hn::Lanes(D()); ++i) {
        lanes[i] = static_cast<T>(lanes[i] / static_cast<Wide>(divisor));
      }
      return hn::LoadU(D(), lanes.data());
    }
  }
};

// Reduces a stride at a time, in registers. With kTail it is the last, short one.
template <ReduceOp kOp, typename F, bool kTail>
struct Strider {
  using D = F::D;
  using Padded = std::array<std::byte, hn::MaxLanes(D()) * sizeof(hn::TFromD<D>)>;

  static HWY_INLINE hn::Vec<D> Load(const Addend& addend, size_t offset, size_t bytes,
                                    bool second) {
    const std::byte* from = addend.data + offset;
    [[maybe_unused]] Padded padded;
    if constexpr (kTail) {
      padded = {};
      from = static_cast<const std::byte*>(std::memcpy(padded.data(), from, bytes));
    }
    if constexpr (kOp == ReduceOp::kPremulSum) {
      return Math<D>::Scale(F::Load(from, second), addend.scale);
    }
    return F::Load(from, second);
  }

  template <typename Addends>
  static HWY_INLINE void Fold(const Addends& addends, int64_t divisor, std::byte* output,
                              size_t offset, size_t bytes) {
    auto first = Load(addends[0], offset, bytes, false);
    auto second = F::kTwoVectors ? Load(addends[0], offset, bytes, true) : first;
    for (size_t i = 1; i < addends.size(); ++i) {
      first = Math<D>::template Combine<kOp>(first, Load(addends[i], offset, bytes, false));
      if constexpr (F::kTwoVectors) {
        second = Math<D>::template Combine<kOp>(second, Load(addends[i], offset, bytes, true));
      }
    }
    if (kOp == ReduceOp::kSum && divisor != 1) {
      first = Math<D>::Divide(first, divisor);
      if constexpr (F::kTwoVectors) second = Math<D>::Divide(second, divisor);
    }
    if constexpr (kTail) {
      Padded padded;
      F::Store(first, second, padded.data());
      std::memcpy(output + offset, padded.data(), bytes);
    } else {
      F::Store(first, second, output + offset);
    }
  }
};

template <ReduceOp kOp, typename T>
void FoldAs(std::span<const Addend> addends, int64_t divisor, const Buffer& output) {
  using F = Format<T>;
  const size_t stride = F::Stride();
  const size_t bytes = output.bytes();
  auto* const out = static_cast<std::byte*>(output.data);
  size_t offset = 0;
  if (kOp == ReduceOp::kSum && addends.size() == 2) {
    // The commonest case gets a loop with no inner one, and its pointers in registers.
    const std::array pair = {addends[0], addends[1]};
    for (; offset + stride <= bytes; offset += stride) {
      Strider<kOp, F, false>::Fold(pair, divisor, out, offset, stride);
    }
  }
  for (; offset + stride <= bytes; offset += stride) {
    Strider<kOp, F, false>::Fold(addends, divisor, out, offset, stride);
  }
  if (offset < bytes) Strider<kOp, F, true>::Fold(addends, divisor, out, offset, bytes - offset);
}

void FoldAny(std::span<const Addend> addends, ReduceOp op, int64_t divisor, const Buffer& output) {
  WithElementType(output.dtype, [&]<typename T>(std::type_identity<T>) {
    using enum ReduceOp;
    switch (op) {
      case kSum:
      case kAvg:
        return FoldAs<kSum, T>(addends, divisor, output);
      case kPremulSum:
        return FoldAs<kPremulSum, T>(addends, divisor, output);
      case kProduct:
        return FoldAs<kProduct, T>(addends, divisor, output);
      case kMin:
        return FoldAs<kMin, T>(addends, divisor, output);
      case kMax:
        return FoldAs<kMax, T>(addends, divisor, output);
      // Bits know nothing of elements.
      case kBitAnd:
        return FoldAs<kBitAnd, uint8_t>(addends, divisor, output);
      case kBitOr:
        return FoldAs<kBitOr, uint8_t>(addends, divisor, output);
      case kBitXor:
        return FoldAs<kBitXor, uint8_t>(addends, divisor, output);
    }
  });
}

// Converts one stride of a half type.
template <typename F, bool kWiden>
HWY_INLINE void ConvertStride(const std::byte* from, std::byte* to) {
  const typename F::D lanes;
  if constexpr (kWiden && F::kTwoVectors) {
    hn::StoreInterleaved2(F::Load(from, false), F::Load(from, true), lanes,
                          reinterpret_cast<float*>(to));
  } else if constexpr (kWiden) {
    Format<float>::Store(F::Load(from, false), hn::Zero(lanes), to);
  } else {
    auto first = Format<float>::Load(from, false);
    auto second = first;
    if constexpr (F::kTwoVectors) {
      hn::LoadInterleaved2(lanes, reinterpret_cast<const float*>(from), first, second);
    }
    F::Store(first, second, to);
  }
}

template <typename T, bool kWiden>
void Convert(const std::byte* from, std::byte* to, size_t count) {
  using F = Format<T>;
  constexpr size_t kFrom = kWiden ? sizeof(T) : sizeof(float);
  constexpr size_t kTo = kWiden ? sizeof(float) : sizeof(T);
  const size_t stride = F::Stride() / sizeof(T);
  size_t done = 0;
  for (; done + stride <= count; done += stride) {
    ConvertStride<F, kWiden>(from + (done * kFrom), to + (done * kTo));
  }
  if (done == count) return;
  using Padded = std::array<std::byte, 2 * hn::MaxLanes(typename F::D()) * sizeof(float)>;
  Padded tail = {};
  Padded converted;
  std::memcpy(tail.data(), from + (done * kFrom), (count - done) * kFrom);
  ConvertStride<F, kWiden>(tail.data(), converted.data());
  std::memcpy(to + (done * kTo), converted.data(), (count - done) * kTo);
}

void WidenAny(const Buffer& halves, std::byte* floats) {
  (halves.dtype == DType::kFloat16
       ? Convert<Float16, true>
       : Convert<BFloat16, true>)(static_cast<const std::byte*>(halves.data), floats, halves.count);
}

void NarrowAny(const std::byte* floats, const Buffer& halves) {
  (halves.dtype == DType::kFloat16
       ? Convert<Float16, false>
       : Convert<BFloat16, false>)(floats, static_cast<std::byte*>(halves.data), halves.count);
}

}  // namespace
}  // namespace stayline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stayline {

HWY_EXPORT(FoldAny);
HWY_EXPORT(WidenAny);
HWY_EXPORT(NarrowAny);

void Fold(std::span<const Addend> addends, ReduceOp op, int64_t divisor, const Buffer& output) {
  HWY_DYNAMIC_DISPATCH(FoldAny)(addends, op, divisor, output);
}

void Widen(const Buffer& halves, std::byte* floats) {
  HWY_DYNAMIC_DISPATCH(WidenAny)(halves, floats);
}

void Narrow(const std::byte* floats, const Buffer& halves) {
  HWY_DYNAMIC_DISPATCH(NarrowAny)(floats, halves);
}

}  // namespace stayline
#endif
