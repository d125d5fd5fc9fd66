// The kernels of device/kernels.h. All are bound by memory, so each is one plain loop over the
// grid. The test double compiles this same file for the host.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "device/kernels.h"
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace stayline {
namespace {

template <typename Function>
__device__ void ForEachIndex(uint64_t count, const Function& function) {
  const uint64_t stride = uint64_t{gridDim.x} * blockDim.x;
  for (uint64_t i = (uint64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < count; i += stride) {
    function(i);
  }
}

template <typename T>
__device__ T Apply(ReduceOp op, T a, T b) {
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) {
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(b)) return b;
    }
    return (op == ReduceOp::kMin ? b < a : a < b) ? b : a;
  }
  if constexpr (std::is_floating_point_v<T>) {
    return op == ReduceOp::kProduct ? a * b : a + b;
  } else {
    // Unsigned, so that it wraps.
    const auto x = uint64_t{static_cast<std::make_unsigned_t<T>>(a)};
    const auto y = uint64_t{static_cast<std::make_unsigned_t<T>>(b)};
    if (op == ReduceOp::kBitAnd) return static_cast<T>(x & y);
    if (op == ReduceOp::kBitOr) return static_cast<T>(x | y);
    if (op == ReduceOp::kBitXor) return static_cast<T>(x ^ y);
    return static_cast<T>(op == ReduceOp::kProduct ? x * y : x + y);
  }
}

// Elements lie in memory as `Stored`, and are worked on as `T`.
template <typename Stored, typename T = Stored>
__device__ void Combine(const CombineKernel& kernel) {
  using Whole = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  using Divisor = std::conditional_t<std::is_integral_v<T>, Whole, T>;
  using Scale = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  const auto* left = static_cast<const Stored*>(kernel.left);
  const int64_t divisor =
      kernel.divisor_on_device != nullptr ? *kernel.divisor_on_device : kernel.divisor;
  ForEachIndex(kernel.count, [&](uint64_t i) {
    const auto right = [&](uint64_t addend) {
      const void* start = static_cast<const char*>(kernel.right) + (addend * kernel.stride);
      const auto value = static_cast<T>(static_cast<const Stored*>(start)[i]);
      if (kernel.op != ReduceOp::kPremulSum) return value;
      return Apply(ReduceOp::kProduct, value, static_cast<T>(static_cast<Scale>(kernel.scale)));
    };
    T value = left == nullptr ? right(0) : Apply(kernel.op, static_cast<T>(left[i]), right(0));
#ifdef __CUDACC__
#pragma unroll 1  // Else compiling takes twice as long.
#endif
    for (uint64_t addend = 1; addend < kernel.addends; ++addend) {
      value = Apply(kernel.op, value, right(addend));
    }
    if (divisor > 1) value = static_cast<T>(value / static_cast<Divisor>(divisor));
    static_cast<Stored*>(kernel.output)[i] = static_cast<Stored>(value);
  });
}

template <typename T>
__device__ void Fill(const FillKernel& kernel) {
  ForEachIndex(kernel.count, [&](uint64_t i) {
    static_cast<T*>(kernel.output)[i] = static_cast<T>(kernel.pattern);
  });
}

template <typename Bits>
__device__ void FlagNonFinite(const FiniteKernel& kernel) {
  const auto exponent = static_cast<Bits>(kernel.exponent);
  ForEachIndex(kernel.count, [&](uint64_t i) {
    if ((static_cast<const Bits*>(kernel.input)[i] & exponent) == exponent) {
      *static_cast<uint8_t*>(kernel.flag) = 1;
    }
  });
}

__device__ uint64_t WordOf(const ChecksumKernel& kernel, uint64_t index) {
  const uint8_t* bytes = static_cast<const uint8_t*>(kernel.input) + (8 * index);
  const uint64_t left = kernel.count - (8 * index);
  if (left >= 8 && reinterpret_cast<uintptr_t>(bytes) % 8 == 0) {
    return *reinterpret_cast<const uint64_t*>(bytes);
  }
  uint64_t word = 0;
  for (uint64_t i = 0; i < 8 && i < left; ++i) word |= uint64_t{bytes[i]} << (8 * i);
  return word;
}

// All threads of a warp call it.
__device__ void AddTo(unsigned long long* total, unsigned long long own) {
  for (int other = warpSize / 2; other > 0; other /= 2) own += __shfl_xor_sync(~0U, own, other);
  if (threadIdx.x % warpSize == 0) atomicAdd(total, own);
}

// A warp takes a block at a time, and its threads take the block's elements in turn.
struct Block {
  uint64_t offset;  // In the quantised form.
  unsigned size;

  template <typename Function>
  __device__ void ForEachElement(const Function& function) const {
    for (unsigned i = threadIdx.x % warpSize; i < size; i += warpSize) function(i);
  }

  __device__ float Decode(const void* form, unsigned i) const {
    const int8_t* own = static_cast<const int8_t*>(form) + offset;
    return static_cast<float>(own[sizeof(float) + i]) * *reinterpret_cast<const float*>(own);
  }

  template <typename Element>
  __device__ void Encode(void* form, const Element& element) const {
    float most = 0;
    ForEachElement([&](unsigned i) {
      const float value = element(i);
      most = fmaxf(most, std::isnan(value) ? INFINITY : fabsf(value));
    });
    for (int other = warpSize / 2; other > 0; other /= 2) {
      most = fmaxf(most, __shfl_xor_sync(~0U, most, other));
    }
    const bool usable = most >= kLeastQuantized && std::isfinite(most);
    int8_t* own = static_cast<int8_t*>(form) + offset;
    if (threadIdx.x % warpSize == 0) {
      *reinterpret_cast<float*>(own) = usable ? most / kQuantizedLevels : (most < 1 ? 0 : NAN);
    }
    const float factor = usable ? kQuantizedLevels / most : 0;
    ForEachElement([&](unsigned i) {
      own[sizeof(float) + i] = static_cast<int8_t>(usable ? rintf(element(i) * factor) : 0);
    });
  }
};

template <typename Stored>
__device__ void Quantize(const QuantizeKernel& kernel) {
  const uint64_t blocks = (kernel.count + kQuantizedBlock - 1) / kQuantizedBlock;
  ForEachIndex(blocks * warpSize, [&](uint64_t thread) {
    const uint64_t index = thread / warpSize;
    const uint64_t first = index * kQuantizedBlock;
    const uint64_t size = index + 1 < blocks ? kQuantizedBlock : kernel.count - first;
    const Block block = {index * kQuantizedBlockBytes, static_cast<unsigned>(size)};
    switch (kernel.stage) {
      case QuantizeKernel::Stage::kPack:
        return block.Encode(kernel.output, [&](unsigned i) {
          return static_cast<float>(static_cast<const Stored*>(kernel.input)[first + i]);
        });
      case QuantizeKernel::Stage::kMerge:
        return block.Encode(kernel.output, [&](unsigned i) {
          float sum = 0;
          for (uint64_t addend = 0; addend < kernel.addends; ++addend) {
            sum += block.Decode(static_cast<const char*>(kernel.input) + addend * kernel.stride, i);
          }
          return sum / kernel.divisor;
        });
      case QuantizeKernel::Stage::kUnpack:
        return block.ForEachElement([&](unsigned i) {
          static_cast<Stored*>(kernel.output)[first + i] =
              static_cast<Stored>(block.Decode(kernel.input, i));
        });
    }
  });
}

}  // namespace

extern "C" __global__ void StaylineCombine(CombineKernel kernel) {
  switch (kernel.dtype) {
    case DType::kFloat32:
      return Combine<float>(kernel);
    case DType::kFloat64:
      return Combine<double>(kernel);
    case DType::kFloat16:
      return Combine<__half, float>(kernel);
    case DType::kBFloat16:
      return Combine<__nv_bfloat16, float>(kernel);
    case DType::kInt8:
      return Combine<int8_t>(kernel);
    case DType::kUint8:
      return Combine<uint8_t>(kernel);
    case DType::kInt16:
      return Combine<int16_t>(kernel);
    case DType::kUint16:
      return Combine<uint16_t>(kernel);
    case DType::kInt32:
      return Combine<int32_t>(kernel);
    case DType::kUint32:
      return Combine<uint32_t>(kernel);
    case DType::kInt64:
      return Combine<int64_t>(kernel);
    case DType::kUint64:
      return Combine<uint64_t>(kernel);
    case DType::kBool:
    case DType::kRaw:
      return;
  }
}

extern "C" __global__ void StaylineFill(FillKernel kernel) {
  if (kernel.element_size == 1) Fill<uint8_t>(kernel);
  if (kernel.element_size == 2) Fill<uint16_t>(kernel);
  if (kernel.element_size == 4) Fill<uint32_t>(kernel);
  if (kernel.element_size == 8) Fill<uint64_t>(kernel);
}

extern "C" __global__ void StaylineFinite(FiniteKernel kernel) {
  if (kernel.element_size == 2) FlagNonFinite<uint16_t>(kernel);
  if (kernel.element_size == 4) FlagNonFinite<uint32_t>(kernel);
  if (kernel.element_size == 8) FlagNonFinite<uint64_t>(kernel);
}

// For these two, a block of the grid is whole warps.
extern "C" __global__ void StaylineChecksum(ChecksumKernel kernel) {
  uint64_t words = 0;
  uint64_t products = 0;
  ForEachIndex((kernel.count + 7) / 8, [&](uint64_t i) {
    const uint64_t word = WordOf(kernel, i);
    const uint64_t keyed = word ^ ((i + 1) * kChecksumKey);
    words += word;
    products += (keyed & 0xffff'ffff) * (keyed >> 32);
  });
  AddTo(static_cast<unsigned long long*>(kernel.sums), words);
  AddTo(static_cast<unsigned long long*>(kernel.sums) + 1, products);
}

extern "C" __global__ void StaylineQuantize(QuantizeKernel kernel) {
  if (kernel.dtype == DType::kFloat32) Quantize<float>(kernel);
  if (kernel.dtype == DType::kFloat64) Quantize<double>(kernel);
  if (kernel.dtype == DType::kFloat16) Quantize<__half>(kernel);
  if (kernel.dtype == DType::kBFloat16) Quantize<__nv_bfloat16>(kernel);
}

}  // namespace stayline
