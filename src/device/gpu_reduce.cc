#include "device/gpu_reduce.h"

#include <vector>

#include "base/status.h"

namespace stayline {
namespace {

CombineKernel InPlace(const Buffer& buffer) {
  return {
      .output = buffer.data, .right = buffer.data, .count = buffer.count, .dtype = buffer.dtype};
}

absl::Status FillWithIdentity(Gpu& gpu, ReduceOp op, const Buffer& output, void* stream) {
  FillKernel fill = {
      .output = output.data, .count = output.count, .element_size = output.element_size()};
  Reduce({}, op, {.data = &fill.pattern, .count = 1, .dtype = output.dtype});
  return gpu.Launch(fill, stream);
}

}  // namespace

absl::Status ReduceOnGpu(Gpu& gpu, std::span<const Addend> addends, ReduceOp op,
                         const Buffer& output, void* stream) {
  std::vector<Addend> counted;
  int64_t total_weight = 0;
  for (const Addend& addend : addends) {
    if (addend.weight > 0) counted.push_back(addend);
    total_weight += addend.weight;
  }
  if (counted.empty()) return FillWithIdentity(gpu, op, output, stream);

  const bool logic = output.dtype == DType::kBool;
  CombineKernel kernel = {.output = output.data,
                          .right = counted[0].data,
                          .count = output.count,
                          .divisor = op == ReduceOp::kAvg ? total_weight : 1,
                          .dtype = logic ? DType::kUint8 : output.dtype,
                          .op = logic ? AsLogic(op) : op};
  if (op == ReduceOp::kPremulSum) {
    for (const Addend& addend : counted) {
      kernel.right = addend.data;
      kernel.scale = addend.scale;
      RETURN_IF_ERROR(gpu.Launch(kernel, stream));
      kernel.left = output.data;
    }
    return absl::OkStatus();
  }
  if (counted.size() > 1) {
    kernel.addends = counted.size();
    kernel.stride = counted[1].data - counted[0].data;
  } else if (kernel.divisor == 1) {
    return gpu.Copy(output.data, kernel.right, output.bytes(), stream);
  }
  return gpu.Launch(kernel, stream);
}

absl::Status DivideOnGpu(Gpu& gpu, const Buffer& buffer, int64_t divisor, void* stream) {
  CombineKernel kernel = InPlace(buffer);
  kernel.divisor = divisor;
  return divisor > 1 ? gpu.Launch(kernel, stream) : absl::OkStatus();
}

absl::Status DivideOnGpu(Gpu& gpu, const Buffer& buffer, const int64_t* divisor, void* stream) {
  CombineKernel kernel = InPlace(buffer);
  kernel.divisor_on_device = divisor;
  return gpu.Launch(kernel, stream);
}

}  // namespace stayline
