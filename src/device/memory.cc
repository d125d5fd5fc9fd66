#include "device/memory.h"

#include <cstring>
#include <limits>

#include "base/status.h"

namespace stayline {

absl::Status CheckHostBuffer(const Buffer& buffer) {
  const size_t size = buffer.element_size();
  if (size == 0) return Error(kBadArgument, "a buffer has an unknown dtype or elements of no size");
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

void Copy(const Buffer& from, const Buffer& to) {
  if (from.data != to.data && from.count > 0) std::memcpy(to.data, from.data, from.bytes());
}

std::string TypeName(const Buffer& buffer) {
  if (buffer.dtype != DType::kRaw) return Name(buffer.dtype);
  return absl::StrCat(buffer.raw_size, "-byte raw");
}

std::string ShapeOf(const Buffer& buffer) {
  return absl::StrCat(TypeName(buffer), "[", buffer.count, "]");
}

}  // namespace stayline
