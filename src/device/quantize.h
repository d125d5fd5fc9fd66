// The stages of a quantised reduction, on host memory. device/kernels.h defines them.

#ifndef STAYLINE_DEVICE_QUANTIZE_H_
#define STAYLINE_DEVICE_QUANTIZE_H_

#include <cstddef>

#include "device/kernels.h"

namespace stayline {

constexpr size_t QuantizedBlocks(size_t count) {
  return (count + kQuantizedBlock - 1) / kQuantizedBlock;
}

constexpr size_t QuantizedBytes(size_t count) {
  return count + (QuantizedBlocks(count) * sizeof(float));
}

// The memory may have any alignment.
void Quantize(const QuantizeKernel& kernel);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_QUANTIZE_H_
