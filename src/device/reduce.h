// Element-wise arithmetic on host memory, with the widest vectors that this processor has. Every
// instruction set gives the same bits.

#ifndef STAYLINE_DEVICE_REDUCE_H_
#define STAYLINE_DEVICE_REDUCE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "stayline/buffer.h"

namespace stayline {

// Sets `output` to inputs[0] op inputs[1] op ..., from left to right; kAvg then divides by their
// number. Each input has the count and dtype of `output`, at any alignment, and may be `output`.
void Reduce(std::span<const std::byte* const> inputs, ReduceOp op, const Buffer& output);

// Divides each element by `divisor`, which is positive. Integers truncate.
void Divide(const Buffer& buffer, int64_t divisor);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_REDUCE_H_
