// What the operators mean, on GPU memory. Each function queues kernels on `stream`.

#ifndef STAYLINE_DEVICE_GPU_REDUCE_H_
#define STAYLINE_DEVICE_GPU_REDUCE_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"

#include "device/gpu.h"
#include "device/reduce.h"

namespace stayline {

// As Reduce. The addends that have a weight lie at equal distances, and only a sole one may be
// `output`. In a kPremulSum, half types are rounded after each of them.
absl::Status ReduceOnGpu(Gpu& gpu, std::span<const Addend> addends, ReduceOp op,
                         const Buffer& output, void* stream);

// Makes a sum an average. The second takes a divisor in device memory.
absl::Status DivideOnGpu(Gpu& gpu, const Buffer& buffer, int64_t divisor, void* stream);
absl::Status DivideOnGpu(Gpu& gpu, const Buffer& buffer, const int64_t* divisor, void* stream);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_GPU_REDUCE_H_
