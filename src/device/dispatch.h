// From a DType at run time to a template's instance, for the arithmetic on the host.

#ifndef STAYLINE_DEVICE_DISPATCH_H_
#define STAYLINE_DEVICE_DISPATCH_H_

#include <cstdint>
#include <type_traits>

#include "stayline/buffer.h"

namespace stayline {

// Calls `function` with std::type_identity of the C++ type that `dtype` stands for, if that is
// a type of numbers.
template <typename Function>
void WithElementType(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(std::type_identity<float>());
    case DType::kFloat64:
      return function(std::type_identity<double>());
    case DType::kInt8:
      return function(std::type_identity<int8_t>());
    case DType::kUint8:
      return function(std::type_identity<uint8_t>());
    case DType::kInt16:
      return function(std::type_identity<int16_t>());
    case DType::kUint16:
      return function(std::type_identity<uint16_t>());
    case DType::kInt32:
      return function(std::type_identity<int32_t>());
    case DType::kUint32:
      return function(std::type_identity<uint32_t>());
    case DType::kInt64:
      return function(std::type_identity<int64_t>());
    case DType::kUint64:
      return function(std::type_identity<uint64_t>());
    case DType::kFloat16:
      return function(std::type_identity<Float16>());
    case DType::kBFloat16:
      return function(std::type_identity<BFloat16>());
    case DType::kBool:
    case DType::kRaw:
      return;
  }
}

}  // namespace stayline

#endif  // STAYLINE_DEVICE_DISPATCH_H_
