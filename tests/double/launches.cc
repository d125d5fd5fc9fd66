// Copies, and launches of Stayline's own kernels, whose source is compiled here for the host.

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "device/quantize.h"
#include "tests/double/common.h"
#include "tests/double/driver.h"

// For a host compiler, CUDA's headers define __global__ and __device__ as nothing.
namespace stayline {
thread_local uint3 gridDim, blockDim, blockIdx, threadIdx;
// A warp is one thread, which has no other to shuffle with.
// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): CUDA's names.
constexpr int warpSize = 1;
template <typename T>
T __shfl_xor_sync(unsigned /*mask*/, T own, int /*other*/) {
  return own;
}
inline void atomicAdd(unsigned long long* total, unsigned long long addend) { *total += addend; }
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
}  // namespace stayline

#include "device/cuda/kernels.cu"

namespace stayline::test::gpu_double {
namespace {

// Serves as both kinds of handle.
struct Code {
  int device = 0;
  std::function<void()> (*prepare)(const void* argument) = nullptr;
};

auto& modules = *new Registry<CUmodule, Code>;
auto& functions = *new Registry<CUfunction, Code>;

constexpr const char* kLaunch = "cuLaunchKernel";

// The kernels stride over the grid, so a small one gives the same result.
template <typename Argument>
void RunGrid(void (*kernel)(Argument), const Argument& argument) {
  gridDim = blockDim = {2, 1, 1};
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) kernel(argument);
  }
}

std::function<void()> Prepare(const FillKernel& fill) {
  Require(std::has_single_bit(fill.element_size) && fill.element_size <= 8, kLaunch,
          "an element has 1, 2, 4 or 8 bytes");
  const Range output = Range::OnDevice(kLaunch, fill.output, fill.count, fill.element_size);
  return [argument = fill, output]() mutable {
    argument.output = output.Access().data();
    RunGrid(StaylineFill, argument);
  };
}

std::function<void()> Prepare(const FiniteKernel& finite) {
  const Range flag = Range::OnDevice(kLaunch, finite.flag, 1, 1);
  const Range input = Range::OnDevice(kLaunch, finite.input, finite.count, finite.element_size);
  return [argument = finite, flag, input]() mutable {
    argument.flag = flag.Access().data();
    argument.input = input.Access().data();
    RunGrid(StaylineFinite, argument);
  };
}

std::function<void()> Prepare(const ChecksumKernel& checksum) {
  const Range sums = Range::OnDevice(kLaunch, checksum.sums, 2, 8);
  const Range input = Range::OnDevice(kLaunch, checksum.input, checksum.count, 1);
  return [argument = checksum, sums, input]() mutable {
    argument.sums = sums.Access().data();
    argument.input = input.Access().data();
    RunGrid(StaylineChecksum, argument);
  };
}

std::function<void()> Prepare(const CombineKernel& combine) {
  constexpr std::array<size_t, 12> kSizes = {4, 8, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2};  // By DType.
  const auto dtype = static_cast<size_t>(combine.dtype);
  Require(dtype < kSizes.size(), kLaunch, "only numbers can be combined");
  const auto range = [&](const void* pointer) {
    return Range::OnDevice(kLaunch, pointer, combine.count, kSizes[dtype]);
  };
  const Range output = range(combine.output);
  const Range left = combine.left == nullptr ? Range() : range(combine.left);
  Require(combine.addends > 0 && combine.stride % kSizes[dtype] == 0, kLaunch,
          "the addends are not aligned");
  const size_t span = ((combine.addends - 1) * combine.stride / kSizes[dtype]) + combine.count;
  const Range right = Range::OnDevice(kLaunch, combine.right, span, kSizes[dtype]);
  const Range divisor = Range::OnDevice(kLaunch, combine.divisor_on_device,
                                        combine.divisor_on_device != nullptr ? 1 : 0, 8);
  Require((combine.left == combine.output || !left.Overlaps(output)) &&
              (combine.right == combine.output || !right.Overlaps(output)),
          kLaunch, "the output overlaps a part of an input");
  return [argument = combine, output, left, right, divisor]() mutable {
    argument.output = output.Access().data();
    argument.left = left.Access().data();
    argument.right = right.Access().data();
    argument.divisor_on_device = reinterpret_cast<const int64_t*>(divisor.Access().data());
    RunGrid(StaylineCombine, argument);
  };
}

std::function<void()> Prepare(const QuantizeKernel& quantize) {
  using enum QuantizeKernel::Stage;
  const uint64_t count = quantize.count;
  const size_t element = quantize.dtype == DType::kFloat64   ? 8
                         : quantize.dtype == DType::kFloat32 ? 4
                                                             : 2;
  const auto range = [&](const void* pointer, bool plain, uint64_t forms) {
    if (plain) return Range::OnDevice(kLaunch, pointer, count, element);
    if (forms == 0) return Range();
    Require((std::bit_cast<uintptr_t>(pointer) | quantize.stride) % sizeof(float) == 0, kLaunch,
            "a step is not aligned");
    return Range::OnDevice(kLaunch, pointer, (forms - 1) * quantize.stride + QuantizedBytes(count),
                           1);
  };
  const Range output = range(quantize.output, quantize.stage == kUnpack, 1);
  const Range input = range(quantize.input, quantize.stage == kPack, quantize.addends);
  Require(!input.Overlaps(output), kLaunch, "the output overlaps the input");
  return [argument = quantize, output, input]() mutable {
    argument.output = output.Access().data();
    argument.input = input.Access().data();
    RunGrid(StaylineQuantize, argument);
  };
}

template <typename Kernel>
std::function<void()> PrepareAs(const void* argument) {
  return Prepare(*static_cast<const Kernel*>(argument));
}

}  // namespace

extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  const auto stream = FindStream(__func__, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  const Range target(__func__, std::bit_cast<void*>(to), size);
  const Range source(__func__, std::bit_cast<void*>(from), size);
  Require(!target.Overlaps(source), __func__, "the ranges overlap");
  if (Fires(Fault::kDeviceLost)) return CUDA_ERROR_ECC_UNCORRECTABLE;
  if (source.on_device() && !target.on_device()) {
    Tally([size](Census& census) { census.bytes_to_host += static_cast<int64_t>(size); });
  }
  Enqueue(stream, [=] { std::ranges::copy(source.Access(), target.Access().begin()); });
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  Require(image != nullptr, __func__, "there is no image");
  const auto* text = static_cast<const char*>(image);
  const bool old_ptx = text[0] == '/' && std::strstr(text, "\n.version 7.0\n") != nullptr;
  if (old_ptx ? Fires(Fault::kNoCompiler) : Fires(Fault::kOldDriver)) {
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  }
  *handle = modules.Add(std::make_shared<Code>(Code{.device = RequireContext(__func__)}));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  const auto code = modules.Find(handle);
  Require(code != nullptr, __func__, "the module is unknown");
  RequireDevice(__func__, code->device);
  Code found = *code;
  if (name == std::string_view("StaylineChecksum")) found.prepare = PrepareAs<ChecksumKernel>;
  if (name == std::string_view("StaylineCombine")) found.prepare = PrepareAs<CombineKernel>;
  if (name == std::string_view("StaylineFill")) found.prepare = PrepareAs<FillKernel>;
  if (name == std::string_view("StaylineFinite")) found.prepare = PrepareAs<FiniteKernel>;
  if (name == std::string_view("StaylineQuantize")) found.prepare = PrepareAs<QuantizeKernel>;
  if (found.prepare == nullptr) return CUDA_ERROR_NOT_FOUND;
  *function = functions.Add(std::make_shared<Code>(found));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned /*shared_bytes*/, CUstream handle, void** arguments,
                        void** extra) {
  const auto code = functions.Find(function);
  Require(code != nullptr, __func__, "the function is unknown");
  RequireDevice(__func__, code->device);
  Require(grid_x >= 1 && grid_x <= INT32_MAX && block_x >= 1 && block_x <= 1024, __func__,
          "a grid has 1 to 2^31 - 1 blocks of 1 to 1024 threads");
  Require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1, __func__,
          "these kernels have one dimension");
  Require(arguments != nullptr && extra == nullptr, __func__, "the argument goes in kernelParams");
  const auto stream = FindStream(__func__, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  Enqueue(stream, code->prepare(arguments[0]));
  return CUDA_SUCCESS;
}

}  // extern "C"

}  // namespace stayline::test::gpu_double
