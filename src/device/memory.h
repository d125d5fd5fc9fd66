// Checking, describing and copying buffers.

#ifndef STAYLINE_DEVICE_MEMORY_H_
#define STAYLINE_DEVICE_MEMORY_H_

#include <cstddef>
#include <string>

#include "absl/status/status.h"

#include "base/bytes.h"
#include "stayline/buffer.h"

namespace stayline {

// OK if `buffer` describes host memory that could exist.
absl::Status CheckHostBuffer(const Buffer& buffer);

inline MutableBytes MemoryOf(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data), buffer.bytes()};
}

// `to` has the size of `from`, and is either the same memory or apart from it.
void Copy(const Buffer& from, const Buffer& to);

// For instance "float32" or "12-byte raw", and with the count, "float32[1024]".
std::string TypeName(const Buffer& buffer);
std::string ShapeOf(const Buffer& buffer);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_MEMORY_H_
