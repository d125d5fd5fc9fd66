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
      {"float16", 2},
      {"bfloat16", 2},
      {"bool", 1},
      {"raw", 0},
  });
  const auto index = static_cast<size_t>(dtype);
  return index < kFacts.size() ? kFacts[index] : DTypeFacts{"an unknown dtype", 0};
}

}  // namespace

size_t Buffer::element_size() const {
  return dtype == DType::kRaw ? raw_size : FactsOf(dtype).size;
}

const char* Name(DType dtype) { return FactsOf(dtype).name; }

const char* Name(ReduceOp op) {
  static constexpr std::array kNames = {"SUM", "AVG", "PRODUCT", "MIN",       "MAX",
                                        "AND", "OR",  "XOR",     "PREMUL_SUM"};
  const auto index = static_cast<size_t>(op);
  return index < kNames.size() ? kNames[index] : "an unknown operator";
}

}  // namespace stayline
