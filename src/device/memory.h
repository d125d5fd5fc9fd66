// Copying and filling buffers.

#ifndef STAYLINE_DEVICE_MEMORY_H_
#define STAYLINE_DEVICE_MEMORY_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"

#include "base/bytes.h"
#include "stayline/buffer.h"

namespace stayline {

// OK if `buffer` describes host memory that could exist.
absl::Status CheckHostBuffer(const Buffer& buffer);

inline MutableBytes MemoryOf(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data), buffer.bytes()};
}

inline Buffer BufferOf(Bytes bytes) {
  return Buffer::Of(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
}

bool Overlap(const Buffer& a, const Buffer& b);

// `to` has the size of `from`, and is either the same memory or apart from it.
void Copy(const Buffer& from, const Buffer& to);

// Sets each element to the value that `op` ignores: 0 for a sum, infinity for a minimum, and so on.
void FillIdentity(const Buffer& buffer, ReduceOp op);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_MEMORY_H_
