#include "device/finite.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/clock.h"
#include "base/status.h"
#include "device/gpu.h"
#include "device/readiness.h"

namespace stayline {
namespace {

// The exponent's bits in each element of a 64-bit word. All are set in a NaN and in an infinity.
uint64_t ExponentBits(DType dtype) {
  if (dtype == DType::kFloat64) return 0x7ff0'0000'0000'0000;
  if (dtype == DType::kFloat32) return 0x7f80'0000'7f80'0000;
  if (dtype == DType::kBFloat16) return 0x7f80'7f80'7f80'7f80;
  return dtype == DType::kFloat16 ? 0x7c00'7c00'7c00'7c00 : 0;
}

}  // namespace

// Adding 1 to a full exponent carries into the sign's place. So one loop with no branch serves all
// types, and the compiler vectorises it.
bool IsFinite(const Buffer& buffer) {
  const uint64_t exponents = ExponentBits(buffer.dtype);
  if (exponents == 0 || buffer.count == 0) return true;
  const uint64_t ones = exponents & ~(exponents << 1);
  const auto* data = static_cast<const std::byte*>(buffer.data);
  const auto carries = [&](size_t offset, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, data + offset, size);
    return (word & exponents) + ones;
  };
  const size_t tail = buffer.bytes() % sizeof(uint64_t);
  const size_t end = buffer.bytes() - tail;
  uint64_t found = carries(end, tail);
  for (size_t offset = 0; offset < end; offset += sizeof(uint64_t)) {
    found |= carries(offset, sizeof(uint64_t));
  }
  return (found & ~exponents) == 0;
}

absl::StatusOr<bool> AreFiniteOnGpu(std::span<const Buffer> buffers, absl::Duration timeout) {
  if (buffers.empty()) return true;
  ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(buffers[0].device.index));
  // One flag for each buffer, since their streams may differ.
  constexpr size_t kFlags = 256;
  ASSIGN_OR_RETURN(const Gpu::Memory flags, gpu->Borrow(Gpu::Place::kDevice, kFlags));
  ASSIGN_OR_RETURN(const Gpu::Memory copies, gpu->Borrow(Gpu::Place::kPinnedHost, kFlags));
  while (!buffers.empty()) {
    const size_t count = std::min(buffers.size(), kFlags);
    Readiness searched;
    for (size_t i = 0; i < count; ++i) {
      const Buffer& buffer = buffers[i];
      std::byte* flag = flags.get() + i;
      const FiniteKernel search = {.flag = flag,
                                   .input = buffer.data,
                                   .count = ExponentBits(buffer.dtype) == 0 ? 0 : buffer.count,
                                   .exponent = ExponentBits(buffer.dtype),
                                   .element_size = buffer.element_size()};
      RETURN_IF_ERROR(
          gpu->Launch(FillKernel{.output = flag, .count = 1, .element_size = 1}, buffer.stream));
      RETURN_IF_ERROR(gpu->Launch(search, buffer.stream));
      RETURN_IF_ERROR(gpu->Copy(copies.get() + i, flag, 1, buffer.stream));
    }
    for (const Buffer& buffer : buffers.first(count)) RETURN_IF_ERROR(searched.Add(*gpu, buffer));
    RETURN_IF_ERROR(searched.Await(SteadyNow() + timeout, {}));
    if (std::ranges::count(std::span(copies.get(), count), std::byte{1}) > 0) return false;
    buffers = buffers.subspan(count);
  }
  return true;
}

}  // namespace stayline
