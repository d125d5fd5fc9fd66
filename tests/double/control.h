// The GPU double is a libcuda.so.1 and a libnccl.so.2 that run on the CPU. A caller that breaks one
// of their rules is aborted with "GPU double: rule broken: ...". This is how tests steer it.

#ifndef STAYLINE_TESTS_DOUBLE_CONTROL_H_
#define STAYLINE_TESTS_DOUBLE_CONTROL_H_

#include <cstddef>
#include <cstdint>

namespace stayline::test::gpu_double {

// GPU_DOUBLE_FAULTS, such as "kStuckKernel,kAbortHangs", stages these for all ranks at load.
enum class Fault : uint8_t {
  // Every init and ncclGroupEnd stays in progress for 20 more polls.
  kSlowProgress,
  // Init stays in progress until abort, and so does that of the peers.
  kInitNeverEnds,
  // Init fails with ncclSystemError, as when /dev/shm is full; or with ncclInternalError, as when a
  // neighbour dies in it.
  kInitSystemError,
  kInitInternalError,
  // The kernel gets stuck, and ncclCommGetAsyncError reports ncclRemoteError.
  kRemoteError,
  // The kernel never ends until abort, and no error is reported.
  kStuckKernel,
  // Like kStuckKernel, but when aborted the kernel sends junk to its peers, whose kernels then end
  // normally with wrong data and no error.
  kJunkOnAbort,
  // ncclCommAbort does not return, nor end the kernels, until Clear.
  kAbortHangs,
  // It ends the kernels, and does not return until Clear. NCCL's takes half a second.
  kAbortLingers,
  // The driver loads only PTX of version 7.0 or older; or not even that.
  kOldDriver,
  kNoCompiler,
  // cuMemAlloc and cuMemHostAlloc fail with CUDA_ERROR_OUT_OF_MEMORY.
  kOutOfMemory,
  // cuEventRecord, cuEventQuery, cuStreamSynchronize and cuMemcpyAsync fail with
  // CUDA_ERROR_ECC_UNCORRECTABLE.
  kDeviceLost,
  // A device's NCCL kernels run one at a time, in the order of their launches, as when all
  // streams share one hardware queue.
  kOneAtATime,
};

// Until Clear. NCCL's faults strike only the communicators with that NCCL rank; -1 is all.
void Stage(Fault fault, int rank = -1);
// Also lets hung aborts go on. A kernel or an init that is already stuck stays so.
void Clear();
// How often it has taken effect in this process since Clear.
int Fired(Fault fault);

struct Census {
  int communicators = 0;
  int blocking_communicators = 0;
  int unused_ids = 0;  // Made in this process, and given to no init in it.
  int streams = 0;
  int events = 0;
  int imports = 0;
  size_t device_bytes = 0;    // Without imports.
  size_t pinned_bytes = 0;    // Allocated or registered.
  int64_t nccl_calls = 0;     // The calls so far that move data.
  int64_t bytes_to_host = 0;  // Copied so far.
};

// What is alive in this process.
Census TakeCensus();

}  // namespace stayline::test::gpu_double

#endif  // STAYLINE_TESTS_DOUBLE_CONTROL_H_
