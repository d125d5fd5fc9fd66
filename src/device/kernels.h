// The arguments of the CUDA kernels, which do on a GPU what NCCL cannot. Pointers are aligned
// to their elements.

#ifndef STAYLINE_DEVICE_KERNELS_H_
#define STAYLINE_DEVICE_KERNELS_H_

#include <cstdint>

#include "stayline/buffer.h"

namespace stayline {

// output[i] = (left[i] op right[i]) / divisor, with the arithmetic of the host's Reduce: a half
// type is rounded once, at the end. `left` may be null. The output may be either input. `dtype` is
// a type of numbers.
struct CombineKernel {
  void* output = nullptr;
  const void* left = nullptr;
  const void* right = nullptr;
  uint64_t count = 0;
  // There may be several of `right`, `stride` bytes apart.
  uint64_t addends = 1;
  uint64_t stride = 0;
  double scale = 1;  // Their factor in a kPremulSum.
  int64_t divisor = 1;
  const int64_t* divisor_on_device = nullptr;  // Takes the place of `divisor`. 0 counts as 1.
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
};

// output[i] = the first `element_size` bytes of `pattern`: 1, 2, 4 or 8.
struct FillKernel {
  void* output = nullptr;
  uint64_t count = 0;
  uint64_t pattern = 0;
  uint64_t element_size = 0;
};

// Sets the byte at `flag` to 1 if an element has all of the bits of `exponent` that fit its size,
// which is 2, 4 or 8.
struct FiniteKernel {
  void* flag = nullptr;
  const void* input = nullptr;
  uint64_t count = 0;
  uint64_t exponent = 0;
  uint64_t element_size = 0;
};

// Adds to the two numbers at `sums`, modulo 2^64: each 8-byte word of the input, of which the last
// is padded with zeros; and the product of the two halves of word ^ key. The key of word i is
// (i + 1) * kChecksumKey. The input need not be aligned, and `count` is in bytes.
inline constexpr uint64_t kChecksumKey = 0x9e37'79b9'7f4a'7c15;
struct ChecksumKernel {
  void* sums = nullptr;
  const void* input = nullptr;
  uint64_t count = 0;
};

// The quantised form of some elements: for each block of them a float32, the step, and then each
// element as an int8, the nearest multiple of that. The last block may be short. A block's step is
// its greatest magnitude over kQuantizedLevels, or NaN if that is not finite, or 0 if it is below
// kLeastQuantized, where a step would not be a normal number.
inline constexpr uint64_t kQuantizedBlock = 128;
inline constexpr uint64_t kQuantizedBlockBytes = sizeof(float) + kQuantizedBlock;
inline constexpr float kQuantizedLevels = 127;
inline constexpr float kLeastQuantized = 0x1p-119F;

// One stage of a quantised reduction of `count` elements. The arithmetic is in float32, and gives
// the same bits on the host, where Quantize takes this too. The input and the output lie apart.
struct QuantizeKernel {
  enum class Stage : uint8_t {
    kPack,    // From elements of `dtype` to their quantised form.
    kMerge,   // From `addends` quantised forms, `stride` bytes apart, to one of sum / divisor.
    kUnpack,  // From the quantised form to elements of `dtype`.
  };

  Stage stage = Stage::kPack;
  DType dtype = DType::kFloat32;
  void* output = nullptr;
  const void* input = nullptr;
  uint64_t count = 0;
  uint64_t addends = 1;
  uint64_t stride = 0;
  float divisor = 1;
};

}  // namespace stayline

#endif  // STAYLINE_DEVICE_KERNELS_H_
