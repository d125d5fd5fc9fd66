#include "device/dock.h"

#include "base/status.h"
#include "device/copy.h"

namespace stayline {

absl::StatusOr<Dock> Dock::Open(Gpu& gpu, size_t bytes, Gpu::Memory window) {
  if (window == nullptr) {
    ASSIGN_OR_RETURN(window, gpu.Borrow(Gpu::Place::kPinnedHost, bytes));
  }
  Dock dock(std::move(window), bytes);
  dock.gpu_ = &gpu;
  ASSIGN_OR_RETURN(dock.stream_, gpu.NewStream());
  return dock;
}

absl::Status Dock::Carry(std::span<const Trip> trips) const {
  absl::Status status = Begin(trips);
  status.Update(Finish());
  return status;
}

absl::Status Dock::Begin(std::span<const Trip> trips) const {
  absl::Status status;
  for (const Trip& trip : trips) {
    std::byte* to = window_.get() + trip.offset;
    std::byte* from = trip.far;
    if (trip.way == Trip::Way::kDeliver) std::swap(to, from);
    if (gpu_ == nullptr) {
      CopyAcrossCores(to, from, trip.bytes);
    } else if (status.ok()) {
      status = gpu_->Copy(to, from, trip.bytes, stream_.get());
    }
  }
  return status;
}

absl::Status Dock::Finish() const {
  return gpu_ != nullptr ? gpu_->Synchronize(stream_.get()) : absl::OkStatus();
}

}  // namespace stayline
