// Views of the memory that operations read and write.

#ifndef STAYLINE_BUFFER_H_
#define STAYLINE_BUFFER_H_

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <type_traits>

namespace stayline {

// The numbers are part of the wire format.
enum class DType : uint8_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kInt8 = 2,
  kUint8 = 3,
  kInt16 = 4,
  kUint16 = 5,
  kInt32 = 6,
  kUint32 = 7,
  kInt64 = 8,
  kUint64 = 9,
  kFloat16 = 10,
  kBFloat16 = 11,
  kBool = 12,
  kRaw = 13,  // Elements of any size, which can be moved but not reduced.
};

// For instance "float32".
const char* Name(DType dtype);

// The storage of the two half types.
struct Float16 {
  uint16_t bits = 0;
};
struct BFloat16 {
  uint16_t bits = 0;
};

template <typename T>
constexpr DType DTypeOf() {
  static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>,
                "only plain values can be sent");
  if (std::is_same_v<T, float>) return DType::kFloat32;
  if (std::is_same_v<T, double>) return DType::kFloat64;
  if (std::is_same_v<T, Float16>) return DType::kFloat16;
  if (std::is_same_v<T, BFloat16>) return DType::kBFloat16;
  if (std::is_same_v<T, bool>) return DType::kBool;
  if (!std::is_integral_v<T> || sizeof(T) > 8) return DType::kRaw;
  constexpr std::array kSigned = {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64};
  constexpr std::array kUnsigned = {DType::kUint8, DType::kUint16, DType::kUint32, DType::kUint64};
  return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T)) % 4];
}

// Where memory lives.
struct Device {
  enum class Kind : uint8_t { kHost, kCuda };

  Kind kind = Kind::kHost;
  int index = 0;  // Of a GPU, as cudaSetDevice counts them.

  friend bool operator==(const Device&, const Device&) = default;
};

// Contiguous elements that somebody else owns.
struct Buffer {
  void* data = nullptr;
  size_t count = 0;
  DType dtype = DType::kFloat32;
  // The bytes in an element of DType::kRaw.
  uint32_t raw_size = 1;
  Device device = {};
  // The cudaStream_t on which GPU memory becomes ready: an operation comes after all that the
  // stream holds when it is submitted. Null is the default stream.
  void* stream = nullptr;

  // A view of host memory. Constant memory may only be the input of an operation.
  template <typename T>
  static Buffer Of(const T* data, size_t count) {
    return {
        .data = const_cast<T*>(data), .count = count, .dtype = DTypeOf<T>(), .raw_size = sizeof(T)};
  }

  // A view of a vector, an array, a span or an Eigen matrix.
  template <typename Range>
  static Buffer Of(Range& range) {
    return Of(std::data(range), static_cast<size_t>(std::size(range)));
  }

  // A view of the memory of GPU `index`.
  template <typename T>
  static Buffer OnGpu(int index, const T* data, size_t count, void* stream = nullptr) {
    Buffer buffer = Of(data, count);
    buffer.device = {Device::Kind::kCuda, index};
    buffer.stream = stream;
    return buffer;
  }

  // 0 if `dtype` is no DType.
  size_t element_size() const;
  size_t bytes() const { return count * element_size(); }

  // `length` elements, from element `offset` on.
  Buffer Slice(size_t offset, size_t length) const {
    Buffer slice = *this;
    slice.data = static_cast<std::byte*>(data) + (offset * element_size());
    slice.count = length;
    return slice;
  }
};

// How a reduction combines elements; docs/reference/collectives.md says which types each takes.
// Integers wrap and their average truncates. Half types are combined in float32 and rounded once,
// to nearest even. NaN propagates through kMin and kMax. The numbers are part of the wire format.
enum class ReduceOp : uint8_t {
  kSum = 0,
  kAvg = 1,
  kProduct = 2,
  kMin = 3,
  kMax = 4,
  kBitAnd = 5,
  kBitOr = 6,
  kBitXor = 7,
  kPremulSum = 8,  // The sum of each rank's elements times its Operation::scale.
};

// For instance "SUM".
const char* Name(ReduceOp op);

}  // namespace stayline

#endif  // STAYLINE_BUFFER_H_
