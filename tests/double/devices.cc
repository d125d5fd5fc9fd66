// Devices and their primary contexts, which are the only ones.

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <vector>

#include "tests/double/common.h"
#include "tests/double/driver.h"

struct CUctx_st {  // NOLINT(readability-identifier-naming)
  int device;
};

namespace stayline::test::gpu_double {
namespace {

std::atomic<bool> initialized = false;
std::array<CUctx_st, kDevices> contexts = {{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, {9}}};

// Has no destructor, so that it outlasts whatever frees GPU memory as a thread ends.
struct ContextStack {
  CUcontext top() const { return depth == 0 ? nullptr : entries[depth - 1]; }

  std::array<CUcontext, 64> entries = {};
  size_t depth = 0;
};
thread_local ContextStack stack;

const std::vector<int>& VisibleDevices() {
  static const auto& visible = *new std::vector<int>([] {
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
    std::istringstream numbers(list == nullptr ? "0,1,2,3" : list);
    std::vector<int> devices;
    for (int device = 0; numbers >> device && device >= 0 && device < kDevices; numbers.ignore()) {
      devices.push_back(device);
    }
    return devices;
  }());
  return visible;
}

bool IsDevice(int device) { return device >= 0 && device < std::ssize(VisibleDevices()); }

}  // namespace

int PhysicalDevice(int device) { return VisibleDevices().at(device); }

void RequireDriver(const char* call) {
  Require(initialized, call, "cuInit must come first");
  Require(!OnStreamThread(), call, "a host function must not call CUDA");
}

int RequireContext(const char* call) {
  RequireDriver(call);
  Require(stack.top() != nullptr, call, "there is no current context");
  return stack.top()->device;
}

void RequireDevice(const char* call, int device) {
  Require(RequireContext(call) == device, call, "the current context is another device's");
}

extern "C" {

CUresult cuInit(unsigned flags) {
  Require(flags == 0, __func__, "the flags must be 0");
  static std::once_flag once;
  std::call_once(once, [] {
    StartMemory();
    StartStreams();
    initialized = true;
  });
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  static const auto& texts = *new std::map<CUresult, const char*>{
      {CUDA_SUCCESS, "no error"},
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
      {CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"},
      {CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available"},
      {CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"},
      {CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"},
      {CUDA_ERROR_NOT_FOUND, "named symbol not found"},
      {CUDA_ERROR_NOT_READY, "device not ready"},
      {CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"}};
  *text = texts.contains(error) ? texts.at(error) : nullptr;
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  RequireDriver(__func__);
  *count = static_cast<int>(VisibleDevices().size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  RequireDriver(__func__);
  if (!IsDevice(ordinal)) return CUDA_ERROR_INVALID_DEVICE;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  RequireDriver(__func__);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  std::snprintf(name, length, "test double, not a GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  RequireDriver(__func__);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  *uuid = {{static_cast<char>(PhysicalDevice(device))}};
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  RequireDriver(__func__);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  RequireDriver(__func__);
  Require(context >= &contexts.front() && context <= &contexts.back(), __func__, "unknown context");
  Require(stack.depth < stack.entries.size(), __func__, "contexts are pushed and never popped");
  stack.entries[stack.depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  RequireContext(__func__);
  if (context != nullptr) *context = stack.top();
  --stack.depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  RequireDriver(__func__);
  if (stack.depth > 0) --stack.depth;
  return context == nullptr ? CUDA_SUCCESS : cuCtxPushCurrent(context);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  RequireDriver(__func__);
  *context = stack.top();
  return CUDA_SUCCESS;
}

}  // extern "C"

}  // namespace stayline::test::gpu_double
