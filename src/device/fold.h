// The vector code under reduce.h.

#ifndef STAYLINE_DEVICE_FOLD_H_
#define STAYLINE_DEVICE_FOLD_H_

#include <cstdint>
#include <span>

#include "device/reduce.h"

namespace stayline {

// The inner loop of Reduce, with the widest vectors that this processor has. Every instruction set
// gives the same numbers. There is at least one addend, weights play no part, and a sum is divided
// by `divisor`.
void Fold(std::span<const Addend> addends, ReduceOp op, int64_t divisor, const Buffer& output);

// Between float16 or bfloat16 and as many float32, at any alignment, rounding as Fold does.
void Widen(const Buffer& halves, std::byte* floats);
void Narrow(const std::byte* floats, const Buffer& halves);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_FOLD_H_
