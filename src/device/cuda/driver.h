// The functions of the CUDA driver, and the translation of its errors.

#ifndef STAYLINE_DEVICE_CUDA_DRIVER_H_
#define STAYLINE_DEVICE_CUDA_DRIVER_H_

#include <cuda.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/library.h"

namespace stayline::cuda {

struct Driver {
  // Loads and initialises the driver, once. Errors are kUnsupported.
  static absl::StatusOr<const Driver*> Get();

  // `what` is what was being done, such as "copying".
  absl::Status Check(CUresult result, const char* what) const;

  Library library;
  STAYLINE_IMPORT(cuInit);
  STAYLINE_IMPORT(cuGetErrorString);
  STAYLINE_IMPORT(cuDeviceGetCount);
  STAYLINE_IMPORT(cuDeviceGet);
  STAYLINE_IMPORT(cuDeviceGetName);
  STAYLINE_IMPORT(cuDeviceGetUuid);
  STAYLINE_IMPORT(cuDevicePrimaryCtxRetain);
  STAYLINE_IMPORT(cuCtxPushCurrent);
  STAYLINE_IMPORT(cuCtxPopCurrent);
  STAYLINE_IMPORT(cuCtxSetCurrent);
  STAYLINE_IMPORT(cuThreadExchangeStreamCaptureMode);
  STAYLINE_IMPORT(cuPointerGetAttribute);
  STAYLINE_IMPORT(cuMemAlloc);
  STAYLINE_IMPORT(cuMemFree);
  STAYLINE_IMPORT(cuMemHostAlloc);
  STAYLINE_IMPORT(cuMemHostRegister);
  STAYLINE_IMPORT(cuMemHostUnregister);
  STAYLINE_IMPORT(cuMemcpyAsync);
  STAYLINE_IMPORT(cuIpcGetMemHandle);
  STAYLINE_IMPORT(cuIpcOpenMemHandle);
  STAYLINE_IMPORT(cuIpcCloseMemHandle);
  STAYLINE_IMPORT(cuStreamCreate);
  STAYLINE_IMPORT(cuStreamDestroy);
  STAYLINE_IMPORT(cuStreamIsCapturing);
  STAYLINE_IMPORT(cuStreamSynchronize);
  STAYLINE_IMPORT(cuStreamWaitEvent);
  STAYLINE_IMPORT(cuEventCreate);
  STAYLINE_IMPORT(cuEventRecord);
  STAYLINE_IMPORT(cuEventQuery);
  STAYLINE_IMPORT(cuModuleLoadData);
  STAYLINE_IMPORT(cuModuleGetFunction);
  STAYLINE_IMPORT(cuLaunchHostFunc);
  STAYLINE_IMPORT(cuLaunchKernel);
};

}  // namespace stayline::cuda

#endif  // STAYLINE_DEVICE_CUDA_DRIVER_H_
