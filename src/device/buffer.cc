#include "stayline/buffer.h"

#include <array>

namespace stayline {
namespace {

struct DTypeFacts {
  const char* name;
  size_t size;
};

DTypeFacts FactsOf(DType dtype) {
  static constexpr auto kFacts = std::to_array<DTypeFacts>({
      {"float32", 4},
      {"float64", 8},
      {"int8", 1},
      {"uint8", 1},
      {"int16", 2},
      {"uint16", 2},
      {"int32", 4},
      {"uint32", 4},
      {"int64", 8},
      {"uint64", 8},
  });
  const auto index = static_cast<size_t>(dtype);
  return index < kFacts.size() ? kFacts[index] : DTypeFacts{"an unknown dtype", 0};
}

}  // namespace

size_t SizeOf(DType dtype) { return FactsOf(dtype).size; }

const char* Name(DType dtype) { return FactsOf(dtype).name; }

const char* Name(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return "SUM";
    case ReduceOp::kAvg:
      return "AVG";
    case ReduceOp::kProduct:
      return "PRODUCT";
    case ReduceOp::kMin:
      return "MIN";
    case ReduceOp::kMax:
      return "MAX";
  }
  return "an unknown operator";
}

}  // namespace stayline
