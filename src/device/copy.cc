// Highway compiles the first part of this file once for each instruction set.

#include "device/copy.h"

#include <atomic>
#include <cstdint>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/copy.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stayline::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// `to` is aligned to a cache line, and `size` is a multiple of one. Without the fence the compiler
// would turn the loop back into a call of memcpy.
void CopyLines(uint8_t* to, const uint8_t* from, size_t size) {
  const hn::CappedTag<uint8_t, 64> d;
  for (size_t i = 0; i < size; i += hn::Lanes(d)) {
    hn::Store(hn::LoadU(d, from + i), d, to + i);
    std::atomic_signal_fence(std::memory_order_acq_rel);
  }
}

}  // namespace
}  // namespace stayline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stayline {

HWY_EXPORT(CopyLines);

void CopyAcrossCores(std::byte* to, const std::byte* from, size_t size) {
  if (size < 2048) {
    std::memcpy(to, from, size);
    return;
  }
  const size_t head = -reinterpret_cast<uintptr_t>(to) % 64;
  const size_t tail = (size - head) % 64;
  std::memcpy(to, from, head);
  HWY_DYNAMIC_DISPATCH(CopyLines)(reinterpret_cast<uint8_t*>(to + head),
                                  reinterpret_cast<const uint8_t*>(from + head),
                                  size - head - tail);
  std::memcpy(to + size - tail, from + size - tail, tail);
}

}  // namespace stayline
#endif
