// Copies between a window that some code can address and memory that it cannot.

#ifndef STAYLINE_DEVICE_BOUNCE_BUFFER_H_
#define STAYLINE_DEVICE_BOUNCE_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "device/gpu.h"

namespace stayline {

struct CopyOp {
  enum class Way : uint8_t { kFetch, kDeliver };  // Into the window, and out of it.

  Way way = Way::kFetch;
  std::byte* far = nullptr;
  size_t offset = 0;  // In the window.
  size_t bytes = 0;
};

// A window, and the means to fill and empty it. Copies refer to the same one. For one thread at a
// time.
class BounceBuffer {
 public:
  // For far memory on the host.
  BounceBuffer(Gpu::Memory window, size_t bytes) : window_(std::move(window)), bytes_(bytes) {}
  // For far memory on `gpu`. The window is on it too, or pinned; by default the latter.
  static absl::StatusOr<BounceBuffer> Open(Gpu& gpu, size_t bytes, Gpu::Memory window = nullptr);

  MutableBytes window() const { return {window_.get(), bytes_}; }

  // Makes the copies in order, and returns when they are over. The far memory must be ready.
  absl::Status Copy(std::span<const CopyOp> copies) const;
  // Its two halves. Finish follows Begin also after an error, so that no copy outlasts it.
  absl::Status Begin(std::span<const CopyOp> copies) const;
  absl::Status Finish() const;

 private:
  Gpu::Memory window_;
  size_t bytes_;
  Gpu* gpu_ = nullptr;
  Gpu::Stream stream_;
};

}  // namespace stayline

#endif  // STAYLINE_DEVICE_BOUNCE_BUFFER_H_
