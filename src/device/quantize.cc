// Highway compiles the first part of this file once for each instruction set. Each stage reads a
// block into float32 values, which stay in the first-level cache, and writes it out again.

#include "device/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/quantize.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "device/formats-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stayline::HWY_NAMESPACE {
namespace {

using Values = std::array<float, kQuantizedBlock>;
using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToSigned<Floats>;
using Levels = hn::Rebind<int8_t, Floats>;

template <typename T>
HWY_INLINE void Widen(const std::byte* from, Values& values) {
  using F = Format<T>;
  for (size_t i = 0; i < kQuantizedBlock; i += F::Stride() / sizeof(T), from += F::Stride()) {
    if constexpr (F::kTwoVectors) {
      hn::StoreInterleaved2(F::Load(from, false), F::Load(from, true), Floats(), &values[i]);
    } else if constexpr (std::is_same_v<T, double>) {
      const hn::Rebind<float, typename F::D> half;
      hn::StoreU(hn::DemoteTo(half, F::Load(from, false)), half, &values[i]);
    } else {
      hn::StoreU(F::Load(from, false), Floats(), &values[i]);
    }
  }
}

template <typename T>
HWY_INLINE void Narrow(const Values& values, std::byte* to) {
  using F = Format<T>;
  for (size_t i = 0; i < kQuantizedBlock; i += F::Stride() / sizeof(T), to += F::Stride()) {
    auto first = hn::Zero(typename F::D());
    auto second = first;
    if constexpr (F::kTwoVectors) {
      hn::LoadInterleaved2(Floats(), &values[i], first, second);
    } else if constexpr (std::is_same_v<T, double>) {
      const hn::Rebind<float, typename F::D> half;
      first = hn::PromoteTo(typename F::D(), hn::LoadU(half, &values[i]));
    } else {
      first = hn::LoadU(Floats(), &values[i]);
    }
    F::Store(first, second, to);
  }
}

// Without their signs, floats are in the order of their bits, with NaN above infinity.
HWY_INLINE float GreatestMagnitude(const Values& values) {
  auto most = hn::Zero(Words());
  for (size_t i = 0; i < kQuantizedBlock; i += hn::Lanes(Floats())) {
    most = hn::Max(most, hn::BitCast(Words(), hn::Abs(hn::LoadU(Floats(), &values[i]))));
  }
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(Words(), most)));
}

HWY_INLINE void Encode(const Values& values, std::byte* block) {
  const float most = GreatestMagnitude(values);
  const bool usable = most >= kLeastQuantized && std::isfinite(most);
  const float step = usable ? most / kQuantizedLevels : (most < 1 ? 0 : NAN);
  std::memcpy(block, &step, sizeof(step));
  auto* const levels = reinterpret_cast<int8_t*>(block + sizeof(step));
  if (!usable) {
    std::fill_n(levels, kQuantizedBlock, 0);
    return;
  }
  // Adding this leaves no bits for a fraction, so the sum is rounded to nearest even, and its low
  // bits are the level. Highway's own rounding is another on some instruction sets.
  const auto shift = hn::Set(Floats(), 0x1.8p23F);
  const auto factor = hn::Set(Floats(), kQuantizedLevels / most);
  for (size_t i = 0; i < kQuantizedBlock; i += hn::Lanes(Floats())) {
    const auto shifted = hn::Add(hn::Mul(hn::LoadU(Floats(), &values[i]), factor), shift);
    const auto level = hn::Sub(hn::BitCast(Words(), shifted), hn::BitCast(Words(), shift));
    hn::StoreU(hn::DemoteTo(Levels(), level), Levels(), levels + i);
  }
}

template <bool kAdd>
HWY_INLINE void Decode(const std::byte* block, Values& values) {
  float step = 0;
  std::memcpy(&step, block, sizeof(step));
  const auto* const levels = reinterpret_cast<const int8_t*>(block + sizeof(step));
  for (size_t i = 0; i < kQuantizedBlock; i += hn::Lanes(Floats())) {
    const auto level = hn::PromoteTo(Words(), hn::LoadU(Levels(), levels + i));
    auto value = hn::Mul(hn::ConvertTo(Floats(), level), hn::Set(Floats(), step));
    if constexpr (kAdd) value = hn::Add(hn::LoadU(Floats(), &values[i]), value);
    hn::StoreU(value, Floats(), &values[i]);
  }
}

// Where a block is read from and written to. A short one goes by way of padded copies.
class Staging {
 public:
  explicit Staging(size_t count) : missing_(kQuantizedBlock - count) {}

  // A whole block has `bytes`, and each element that is missing takes `each` off its end.
  HWY_INLINE const std::byte* Read(const std::byte* from, size_t bytes, size_t each) {
    if (missing_ == 0) return from;
    padded_ = {};
    std::memcpy(padded_.data(), from, bytes - (missing_ * each));
    return padded_.data();
  }
  HWY_INLINE std::byte* Target(std::byte* to) { return missing_ == 0 ? to : padded_.data(); }
  HWY_INLINE void Finish(std::byte* to, size_t bytes, size_t each) {
    if (missing_ > 0) std::memcpy(to, padded_.data(), bytes - (missing_ * each));
  }

 private:
  const size_t missing_;
  alignas(double) std::array<std::byte, kQuantizedBlock * sizeof(double)> padded_;
};

template <typename T>
void QuantizeAs(const QuantizeKernel& kernel) {
  using enum QuantizeKernel::Stage;
  constexpr size_t kPlainBytes = kQuantizedBlock * sizeof(T);
  const auto* from = static_cast<const std::byte*>(kernel.input);
  auto* to = static_cast<std::byte*>(kernel.output);
  Values values;
  for (size_t first = 0; first < kernel.count; first += kQuantizedBlock) {
    const size_t index = first / kQuantizedBlock;
    const size_t plain = index * kPlainBytes;
    const size_t packed = index * kQuantizedBlockBytes;
    Staging staging(std::min(kQuantizedBlock, kernel.count - first));
    if (kernel.stage == kUnpack) {
      Decode<false>(staging.Read(from + packed, kQuantizedBlockBytes, 1), values);
      Narrow<T>(values, staging.Target(to + plain));
      staging.Finish(to + plain, kPlainBytes, sizeof(T));
      continue;
    }
    if (kernel.stage == kPack) {
      Widen<T>(staging.Read(from + plain, kPlainBytes, sizeof(T)), values);
    } else {
      values = {};
      for (size_t addend = 0; addend < kernel.addends; ++addend) {
        const std::byte* block = from + (addend * kernel.stride) + packed;
        Decode<true>(staging.Read(block, kQuantizedBlockBytes, 1), values);
      }
      for (float& value : values) value /= kernel.divisor;
    }
    Encode(values, staging.Target(to + packed));
    staging.Finish(to + packed, kQuantizedBlockBytes, 1);
  }
}

void QuantizeAny(const QuantizeKernel& kernel) {
  if (kernel.dtype == DType::kFloat32) QuantizeAs<float>(kernel);
  if (kernel.dtype == DType::kFloat64) QuantizeAs<double>(kernel);
  if (kernel.dtype == DType::kFloat16) QuantizeAs<Float16>(kernel);
  if (kernel.dtype == DType::kBFloat16) QuantizeAs<BFloat16>(kernel);
}

}  // namespace
}  // namespace stayline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stayline {

HWY_EXPORT(QuantizeAny);

void Quantize(const QuantizeKernel& kernel) { HWY_DYNAMIC_DISPATCH(QuantizeAny)(kernel); }

}  // namespace stayline
#endif
