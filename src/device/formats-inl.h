// How elements get into vectors and back. Highway includes this once for each instruction set.

#if defined(STAYLINE_DEVICE_FORMATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef STAYLINE_DEVICE_FORMATS_INL_H_
#undef STAYLINE_DEVICE_FORMATS_INL_H_
#else
#define STAYLINE_DEVICE_FORMATS_INL_H_
#endif

#include <array>
#include <cstddef>
#include <cstring>

#include "hwy/highway.h"

#include "stayline/buffer.h"

HWY_BEFORE_NAMESPACE();
namespace stayline::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// A Format says how elements lie in memory. One stride of them loads into one vector of lanes, or
// into two.
template <typename T>
struct Format {
  using D = hn::ScalableTag<T>;
  static constexpr bool kTwoVectors = false;
  static size_t Stride() { return hn::Lanes(D()) * sizeof(T); }

  static HWY_INLINE hn::Vec<D> Load(const std::byte* from, bool /*second*/) {
    return hn::LoadU(D(), reinterpret_cast<const T*>(from));
  }
  static HWY_INLINE void Store(hn::Vec<D> lanes, hn::Vec<D> /*second*/, std::byte* to) {
    hn::StoreU(lanes, D(), reinterpret_cast<T*>(to));
  }
};

// A bfloat16 is the upper half of a float32. Taking the even and the odd elements apart needs only
// shifts and masks.
template <>
struct Format<BFloat16> {
  using D = hn::ScalableTag<float>;
  using Bits = hn::RebindToUnsigned<D>;
  static constexpr bool kTwoVectors = true;
  static size_t Stride() { return hn::Lanes(D()) * sizeof(float); }

  static HWY_INLINE hn::Vec<D> Load(const std::byte* from, bool second) {
    const auto pairs = hn::LoadU(Bits(), reinterpret_cast<const uint32_t*>(from));
    return hn::BitCast(D(), second ? UpperHalf(pairs) : hn::ShiftLeft<16>(pairs));
  }
  static HWY_INLINE void Store(hn::Vec<D> even, hn::Vec<D> odd, std::byte* to) {
    hn::StoreU(hn::Or(hn::ShiftRight<16>(Round(even)), UpperHalf(Round(odd))), Bits(),
               reinterpret_cast<uint32_t*>(to));
  }

  static HWY_INLINE hn::Vec<Bits> UpperHalf(hn::Vec<Bits> bits) {
    return hn::And(bits, hn::Set(Bits(), 0xffff0000));
  }
  // Makes the upper half the nearest bfloat16, ties to even. A NaN comes from a bfloat16 or from
  // the processor, so its lower half is zero and nothing carries.
  static HWY_INLINE hn::Vec<Bits> Round(hn::Vec<D> lanes) {
    const auto bits = hn::BitCast(Bits(), lanes);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Bits(), 1));
    return hn::Add(hn::Add(bits, odd), hn::Set(Bits(), 0x7fff));
  }
};

template <>
struct Format<Float16> {
  using D = hn::ScalableTag<float>;
  static constexpr bool kTwoVectors = false;
  static size_t Stride() { return hn::Lanes(D()) * sizeof(Float16); }

#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2
  // Without F16C, Highway's conversions truncate and know no infinity; the compiler's are exact.
  static HWY_INLINE hn::Vec<D> Load(const std::byte* from, bool /*second*/) {
    std::array<_Float16, hn::MaxLanes(D())> halves;
    std::array<float, hn::MaxLanes(D())> lanes;
    std::memcpy(halves.data(), from, sizeof(halves));
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = halves[i];
    return hn::LoadU(D(), lanes.data());
  }
  static HWY_INLINE void Store(hn::Vec<D> vector, hn::Vec<D> /*second*/, std::byte* to) {
    std::array<_Float16, hn::MaxLanes(D())> halves;
    std::array<float, hn::MaxLanes(D())> lanes;
    hn::StoreU(vector, D(), lanes.data());
    for (size_t i = 0; i < lanes.size(); ++i) halves[i] = static_cast<_Float16>(lanes[i]);
    std::memcpy(to, halves.data(), sizeof(halves));
  }
#else
  using Halves = hn::Rebind<hwy::float16_t, D>;
  static HWY_INLINE hn::Vec<D> Load(const std::byte* from, bool /*second*/) {
    return hn::PromoteTo(D(), hn::LoadU(Halves(), reinterpret_cast<const hwy::float16_t*>(from)));
  }
  static HWY_INLINE void Store(hn::Vec<D> lanes, hn::Vec<D> /*second*/, std::byte* to) {
    hn::StoreU(hn::DemoteTo(Halves(), lanes), Halves(), reinterpret_cast<hwy::float16_t*>(to));
  }
#endif
};

}  // namespace stayline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
