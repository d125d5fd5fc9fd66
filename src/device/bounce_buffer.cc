#include "device/bounce_buffer.h"

#include "base/status.h"
#include "device/copy.h"

namespace stayline {

absl::StatusOr<BounceBuffer> BounceBuffer::Open(Gpu& gpu, size_t bytes, Gpu::Memory window) {
  if (window == nullptr) {
    ASSIGN_OR_RETURN(window, gpu.Borrow(Gpu::Place::kPinnedHost, bytes));
  }
  BounceBuffer bounce(std::move(window), bytes);
  bounce.gpu_ = &gpu;
  ASSIGN_OR_RETURN(bounce.stream_, gpu.NewStream());
  return bounce;
}

absl::Status BounceBuffer::Copy(std::span<const CopyOp> copies) const {
  absl::Status status = Begin(copies);
  status.Update(Finish());
  return status;
}

absl::Status BounceBuffer::Begin(std::span<const CopyOp> copies) const {
  absl::Status status;
  for (const CopyOp& copy : copies) {
    std::byte* to = window_.get() + copy.offset;
    std::byte* from = copy.far;
    if (copy.way == CopyOp::Way::kDeliver) std::swap(to, from);
    if (gpu_ == nullptr) {
      CopyAcrossCores(to, from, copy.bytes);
    } else if (status.ok()) {
      status = gpu_->Copy(to, from, copy.bytes, stream_.get());
    }
  }
  return status;
}

absl::Status BounceBuffer::Finish() const {
  return gpu_ != nullptr ? gpu_->Synchronize(stream_.get()) : absl::OkStatus();
}

}  // namespace stayline
