// Test data, and what reductions must make of it, worked out one element at a time.

#ifndef STAYLINE_TESTS_SUPPORT_REFERENCE_H_
#define STAYLINE_TESTS_SUPPORT_REFERENCE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "stayline/buffer.h"

namespace stayline::test {

// Elements that own their memory.
struct Tensor {
  Buffer shape;  // Without a pointer.
  std::vector<std::byte> bytes;

  // Floats are between -2 and 2 with all of their bits in use; other types take any value. `coarse`
  // floats are odd multiples of 1/4, on which three ranks get the same result in any order.
  static Tensor Random(const Buffer& shape, uint64_t seed, bool coarse = false);

  Buffer view() {
    Buffer buffer = shape;
    buffer.data = bytes.data();
    return buffer;
  }
};

struct Operand {
  const Tensor* tensor;
  int64_t weight = 1;
  double scale = 1;
};

// At least one operand has weight.
Tensor SerialReduce(const std::vector<Operand>& operands, ReduceOp op);

// The same for a quantised kSum or kAvg among several ranks, of finite floats.
Tensor SerialQuantizedReduce(const std::vector<Operand>& operands, ReduceOp op);

// A tensor of floats as numbers, and back, by way of float32.
std::vector<float> NumbersOf(const Tensor& tensor);
Tensor TensorOf(const std::vector<float>& numbers, DType dtype);

inline constexpr std::array kFloatTypes = {DType::kFloat64, DType::kFloat32, DType::kFloat16,
                                           DType::kBFloat16};

// Every pair of a type and an operator, and whether the manual promises it.
struct Reduction {
  DType dtype;
  ReduceOp op;
  bool supported;
};
std::vector<Reduction> AllReductions();

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_REFERENCE_H_
