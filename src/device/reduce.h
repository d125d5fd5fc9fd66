// What the operators mean, on host memory.

#ifndef STAYLINE_DEVICE_REDUCE_H_
#define STAYLINE_DEVICE_REDUCE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"

#include "stayline/buffer.h"

namespace stayline {

// One rank's part in a reduction. See Operation for the weight and the scale.
struct Addend {
  const std::byte* data = nullptr;
  int64_t weight = 1;
  double scale = 1;
};

inline bool IsFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 || dtype == DType::kFloat16 ||
         dtype == DType::kBFloat16;
}

inline bool IsBitwise(ReduceOp op) {
  return op == ReduceOp::kBitAnd || op == ReduceOp::kBitOr || op == ReduceOp::kBitXor;
}

// kUnsupported if `op` has no meaning for `dtype`, or with that `scale`.
absl::Status CheckReduction(ReduceOp op, DType dtype, double scale);

// The operator that does on bytes what `op` does on bools: kBitOr, kBitXor or kProduct. A sum is an
// OR and a product an AND, as in PyTorch.
ReduceOp AsLogic(ReduceOp op);

// Sets `output` to addends[0] op addends[1] op ..., from left to right. Each has the count and
// dtype of `output`, at any alignment, and may be `output`.
void Reduce(std::span<const Addend> addends, ReduceOp op, const Buffer& output);

// The type of partial results in a reduction of several stages. Half types have float32, so that
// they are still rounded only once.
inline DType PartialType(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? DType::kFloat32 : dtype;
}

// Reduce, for addends of type `from`. That and the type of `output` have one PartialType.
void Reduce(std::span<const Addend> addends, DType from, ReduceOp op, const Buffer& output);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_REDUCE_H_
