// Raw memory, as it goes on the wire.

#ifndef STAYLINE_BASE_BYTES_H_
#define STAYLINE_BASE_BYTES_H_

#include <bit>
#include <cstddef>
#include <span>
#include <string>
#include <type_traits>

namespace stayline {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// A struct that can be sent as it is: no padding, no pointers to relocate.
template <typename T>
concept WireStruct = std::has_unique_object_representations_v<T>;

template <WireStruct T>
Bytes BytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <WireStruct T>
MutableBytes MutableBytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

inline Bytes BytesOf(const std::string& text) { return std::as_bytes(std::span(text)); }
inline MutableBytes MutableBytesOf(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

}  // namespace stayline

#endif  // STAYLINE_BASE_BYTES_H_
