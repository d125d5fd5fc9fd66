#include "device/memory.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/status.h"
#include "device/dispatch.h"

namespace stayline {
namespace {

template <typename T>
T IdentityOf(ReduceOp op) {
  using Limits = std::numeric_limits<T>;
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kAvg:
      break;
    case ReduceOp::kProduct:
      return 1;
    case ReduceOp::kMin:
      return Limits::has_infinity ? Limits::infinity() : Limits::max();
    case ReduceOp::kMax:
      return Limits::has_infinity ? static_cast<T>(-Limits::infinity()) : Limits::lowest();
  }
  return 0;
}

uintptr_t AddressOf(const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); }

}  // namespace

absl::Status CheckHostBuffer(const Buffer& buffer) {
  const size_t size = SizeOf(buffer.dtype);
  if (size == 0) return Error(kBadArgument, "a buffer has an unknown dtype");
  if (buffer.device.kind != Device::Kind::kHost) {
    return Error(kUnsupported, "a buffer is on a GPU, and only host memory is supported");
  }
  if (buffer.count > std::numeric_limits<ptrdiff_t>::max() / size) {
    return Error(kBadArgument, "a buffer has an impossible count of ", buffer.count);
  }
  if (buffer.data == nullptr && buffer.count > 0) {
    return Error(kBadArgument, "a buffer of ", buffer.count, " elements has a null pointer");
  }
  return absl::OkStatus();
}

bool Overlap(const Buffer& a, const Buffer& b) {
  return std::max(AddressOf(a), AddressOf(b)) <
         std::min(AddressOf(a) + a.bytes(), AddressOf(b) + b.bytes());
}

void Copy(const Buffer& from, const Buffer& to) {
  if (from.data != to.data && from.count > 0) std::memcpy(to.data, from.data, from.bytes());
}

void FillIdentity(const Buffer& buffer, ReduceOp op) {
  WithElementType(buffer.dtype, [&]<typename T>(std::type_identity<T>) {
    std::fill_n(static_cast<T*>(buffer.data), buffer.count, IdentityOf<T>(op));
  });
}

}  // namespace stayline
