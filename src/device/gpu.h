// All that Stayline asks of CUDA, with none of its types. The driver is loaded when it is first
// needed, so one build serves machines with and without a GPU.

#ifndef STAYLINE_DEVICE_GPU_H_
#define STAYLINE_DEVICE_GPU_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "device/kernels.h"

namespace stayline {

// One device, in the primary context that the CUDA runtime uses too. It lives as long as the
// process. Thread-safe; no call but MakeCurrent changes the calling thread's context.
//
// A `stream` is a cudaStream_t. Errors are kExhausted, kBadArgument for a handle or a pointer that
// the driver does not know, and kGpuFailed. No call disturbs the capture of a CUDA graph on another
// stream.
class Gpu {
 public:
  // Each gives its resource back when its last copy goes. Work that is still queued may use a
  // Stream or an Event after that, but no Memory.
  using Stream = std::shared_ptr<void>;
  using Event = std::shared_ptr<void>;
  using Memory = std::shared_ptr<std::byte>;

  using IpcHandle = std::array<char, 64>;

  enum class Place : uint8_t { kDevice, kPinnedHost };

  // kUnsupported, with the reason, if this build or this machine can use no GPU.
  static absl::Status CheckDriver();
  // How many this process sees. It makes no context.
  static absl::StatusOr<int> Count();
  static absl::StatusOr<Gpu*> Open(int index);
  static std::vector<Gpu*> Opened();

  virtual int index() const = 0;
  virtual std::string name() const = 0;
  // The same in every process, whichever devices that sees.
  virtual std::array<char, 16> uuid() const = 0;

  // For a thread of our own that goes on to call NCCL.
  virtual absl::Status MakeCurrent() const = 0;

  // kBadArgument unless `pointer` is this device's.
  virtual absl::Status CheckOwns(const void* pointer) const = 0;

  // Freeing this waits for all work on the device.
  virtual absl::StatusOr<Memory> Allocate(size_t bytes) = 0;
  // Scratch memory, which goes back to a pool instead. So a stuck kernel cannot hold up its owner's
  // end, and rebuilding a group allocates nothing. For a few fixed sizes only.
  virtual absl::StatusOr<Memory> Borrow(Place place, size_t bytes) = 0;
  // Pins host memory until the result goes.
  virtual absl::StatusOr<Memory> Pin(MutableBytes bytes) = 0;

  // Device memory from Allocate or Borrow, for another process; which must let go of it first.
  virtual absl::StatusOr<IpcHandle> Export(const Memory& memory) = 0;
  virtual absl::StatusOr<Memory> Import(const IpcHandle& handle) = 0;

  // It does not wait for the default stream.
  virtual absl::StatusOr<Stream> NewStream() = 0;
  // Marks the end of what `stream` holds now. Events are pooled, since destroying one can block
  // behind another thread's wait for the device. kUnsupported while the stream is being captured.
  virtual absl::StatusOr<Event> Record(void* stream) = 0;
  virtual absl::StatusOr<bool> HasHappened(const Event& event) = 0;
  // Blocks with no deadline, so only for a stream that waits for no other.
  virtual absl::Status Synchronize(void* stream) = 0;

  // These queue work on `stream`. Host memory must be pinned.
  virtual absl::Status WaitFor(const Event& event, void* stream) = 0;
  virtual absl::Status Copy(void* to, const void* from, size_t bytes, void* stream) = 0;
  // `callback` runs on a thread of the driver's, and must neither block nor call CUDA.
  virtual absl::Status Notify(std::function<void()> callback, void* stream) = 0;
  virtual absl::Status Launch(const ChecksumKernel& kernel, void* stream) = 0;
  virtual absl::Status Launch(const CombineKernel& kernel, void* stream) = 0;
  virtual absl::Status Launch(const FillKernel& kernel, void* stream) = 0;
  virtual absl::Status Launch(const FiniteKernel& kernel, void* stream) = 0;
  virtual absl::Status Launch(const QuantizeKernel& kernel, void* stream) = 0;

  // Launch does this too if it must, but it may wait for all work on the device.
  virtual absl::Status LoadKernels() = 0;

 protected:
  ~Gpu() = default;
};

}  // namespace stayline

#endif  // STAYLINE_DEVICE_GPU_H_
