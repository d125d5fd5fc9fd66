#include "backends/host/pinned_stagers.h"

#include <utility>

#include "base/status.h"
#include "group/slices.h"

namespace stayline::host {
namespace {

class PinnedStager final : public Stager {
 public:
  PinnedStager(BounceBuffer bounce, Readiness ready, std::stop_token stop)
      : bounce_(std::move(bounce)), ready_(std::move(ready)), stop_(std::move(stop)) {}

  MutableBytes window() const override { return bounce_.window(); }

  // The host does the waiting. A copy that was queued behind the caller's stream could not be
  // called off, and might touch the buffers after the operation had failed.
  absl::Status Copy(std::span<const CopyOp> copies, absl::Time deadline) override {
    RETURN_IF_ERROR(std::exchange(ready_, {}).Await(deadline, stop_));
    return copies.empty() ? absl::OkStatus() : bounce_.Copy(copies);
  }

 private:
  const BounceBuffer bounce_;
  Readiness ready_;
  const std::stop_token stop_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Stager>> PinnedStagers::For(const Task& task,
                                                           const std::stop_token& stop) {
  const int staging_slot = StagingSlotOf(task.operation);
  const MutexLock lock(mutex_);
  if (!bounce_buffers_.contains(staging_slot)) {
    ASSIGN_OR_RETURN(BounceBuffer bounce,
                     BounceBuffer::Open(*task.gpu, WindowBytes(task.operation.kind, false)));
    bounce_buffers_.emplace(staging_slot, std::move(bounce));
  }
  return std::make_shared<PinnedStager>(bounce_buffers_.at(staging_slot), task.ready, stop);
}

}  // namespace stayline::host
