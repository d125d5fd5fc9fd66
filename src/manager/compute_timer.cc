#include "manager/compute_timer.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline {

void ComputeTimer::Start() {
  const MutexLock lock(mutex_);
  spans_.clear();
  followed_.reset();
  stopped_ = false;
  running_since_ = SteadyNow();
}

void ComputeTimer::Follow(const Buffer& buffer) {
  if (!OnGpu(buffer)) return;
  const MutexLock lock(mutex_);
  followed_ = buffer;
}

void ComputeTimer::Pause() {
  const MutexLock lock(mutex_);
  EndSpan();
}

void ComputeTimer::Resume() {
  const MutexLock lock(mutex_);
  if (!stopped_ && !running_since_.has_value()) running_since_ = SteadyNow();
}

void ComputeTimer::Stop() {
  const MutexLock lock(mutex_);
  EndSpan();
  stopped_ = true;
}

void ComputeTimer::Abandon() {
  const MutexLock lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  running_since_.reset();
  spans_.clear();
}

// Spans overlap where the GPU was still at work when the host went on.
absl::Duration ComputeTimer::Total() const {
  const MutexLock lock(mutex_);
  absl::Duration total;
  absl::Time counted_until = absl::InfinitePast();
  for (const Span& span : spans_) {
    const int64_t length = *span.nanoseconds;
    const absl::Time end = length < 0 ? SteadyNow() : span.begin + absl::Nanoseconds(length);
    total += std::max(end - std::max(span.begin, counted_until), absl::ZeroDuration());
    counted_until = std::max(counted_until, end);
  }
  return total;
}

void ComputeTimer::EndSpan() {
  if (!running_since_.has_value()) return;
  spans_.push_back(
      {*std::exchange(running_since_, std::nullopt), std::make_shared<std::atomic<int64_t>>(-1)});
  const auto end = [span = spans_.back()] {
    *span.nanoseconds = absl::ToInt64Nanoseconds(SteadyNow() - span.begin);
  };
  if (!followed_.has_value()) return end();
  if (AfterStream(*followed_, end).ok()) return;
  // The step's operations report what is wrong with the GPU.
  spans_.clear();
  stopped_ = true;
}

absl::Status ComputeTimer::AfterStream(const Buffer& buffer, std::function<void()> callback) {
  ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(buffer.device.index));
  ASSIGN_OR_RETURN(const Gpu::Event reached, gpu->Record(buffer.stream));
  if (gpu != gpu_) {
    ASSIGN_OR_RETURN(watcher_, gpu->NewStream());
    gpu_ = gpu;
  }
  RETURN_IF_ERROR(gpu->WaitFor(reached, watcher_.get()));
  return gpu->Notify(std::move(callback), watcher_.get());
}

}  // namespace stayline
