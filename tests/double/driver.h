// The inside of the CUDA double, on which the NCCL double is built. A `call` is the name of the
// function to blame if a rule is broken.

#ifndef STAYLINE_TESTS_DOUBLE_DRIVER_H_
#define STAYLINE_TESTS_DOUBLE_DRIVER_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace stayline::test::gpu_double {

// Four are visible, unless CUDA_VISIBLE_DEVICES says otherwise.
inline constexpr int kDevices = 10;

// Requires that cuInit has been called, and that this is not a host function.
void RequireDriver(const char* call);
// Also requires a current context, and returns its device.
int RequireContext(const char* call);
// Also requires that it is this device's.
void RequireDevice(const char* call, int device);
// Requires that the call, which may wait for the device, cannot invalidate a capture.
void RequireSafeInCapture(const char* call);
// Its number in the machine, whatever CUDA_VISIBLE_DEVICES says.
int PhysicalDevice(int device);

// The parts of cuInit.
void StartMemory();
void StartStreams();

class Stream;

// A place in a stream's queue. The default one has been reached.
struct Mark {
  bool Reached() const;
  void Await() const;

  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
};

// Null if the handle is unknown. Requires a current context of the stream's device.
std::shared_ptr<Stream> FindStream(const char* call, CUstream handle);
// Returns the place after `work`.
Mark Enqueue(const std::shared_ptr<Stream>& stream, std::function<void()> work);
bool OnStreamThread();

struct Allocation;

// Bytes that a call was given, kept for when its work runs. The default range is empty.
class Range {
 public:
  Range() = default;
  // Requires that they lie in one allocation of device memory or pinned memory.
  Range(const char* call, const void* pointer, size_t size);
  // Requires memory of the current device, aligned to its elements.
  static Range OnDevice(const char* call, const void* pointer, size_t count, size_t element_size);

  // Where the host finds them. Requires that they have not been freed.
  std::span<std::byte> Access() const;
  bool on_device() const;
  bool Overlaps(const Range& other) const;

 private:
  const char* call_ = "";
  std::shared_ptr<Allocation> allocation_;
  size_t offset_ = 0;
  size_t size_ = 0;
};

}  // namespace stayline::test::gpu_double

#endif  // STAYLINE_TESTS_DOUBLE_DRIVER_H_
