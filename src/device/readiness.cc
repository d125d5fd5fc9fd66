#include "device/readiness.h"

#include <algorithm>
#include <utility>

#include "base/pacer.h"
#include "base/status.h"
#include "base/subscription.h"
#include "device/hang.h"

namespace stayline {

absl::Status Readiness::Add(Gpu& gpu, const Buffer& buffer) {
  const auto covers = [&](const Mark& m) { return m.gpu == &gpu && m.stream == buffer.stream; };
  if (std::ranges::any_of(marks_, covers)) return absl::OkStatus();
  ASSIGN_OR_RETURN(Gpu::Event event, gpu.Record(buffer.stream));
  if (marks_.empty()) since_ = SteadyNow();
  marks_.push_back({&gpu, buffer.stream, std::move(event)});
  return absl::OkStatus();
}

absl::Status Readiness::Order(Gpu& gpu, void* stream) const {
  for (const Mark& mark : marks_) RETURN_IF_ERROR(gpu.WaitFor(mark.event, stream));
  return absl::OkStatus();
}

absl::StatusOr<bool> Readiness::Reached() const {
  for (const Mark& mark : marks_) {
    ASSIGN_OR_RETURN(const bool happened, mark.gpu->HasHappened(mark.event));
    if (!happened) return false;
  }
  return true;
}

absl::Status Readiness::Await(absl::Time deadline, const std::stop_token& stop) const {
  for (const Pacer pacer;; pacer.Pause()) {
    ASSIGN_OR_RETURN(const bool reached, Reached());
    if (reached) return absl::OkStatus();
    if (stop.stop_requested() || SteadyNow() >= deadline) break;
  }
  Abandon();
  return stop.stop_requested() ? Error(kAborted, "aborted") : TimedOut();
}

absl::Status Readiness::TimedOut() {
  return Error(kDeadline, "timed out: the earlier work on a buffer's stream never ended");
}

void Readiness::Abandon() const {
  if (marks_.empty()) return;
  const absl::Status error =
      Error(kGpuFailed, "GPU ", marks_[0].gpu->index(), " hangs: the work on a stream never ended");
  Subscription<GpuHang>::Announce({error, *this});
}

}  // namespace stayline
