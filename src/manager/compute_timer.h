// Times what a replica computes in a step, less its waits for peers. Shares follow that time.
//
// The host runs ahead of a GPU. So once a step has contributed from one, a span of computing ends
// when that buffer's stream has done what it then held. A stream of the timer's own waits for that
// and reads the clock, so that the program's is never held up.

#ifndef STAYLINE_MANAGER_COMPUTE_TIMER_H_
#define STAYLINE_MANAGER_COMPUTE_TIMER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "device/gpu.h"
#include "stayline/buffer.h"

namespace stayline {

// Thread-safe.
class ComputeTimer {
 public:
  // Forgets the last step.
  void Start();
  // If `buffer` is on a GPU, its stream must last until Stop.
  void Follow(const Buffer& buffer);
  // Around a wait for peers.
  void Pause();
  void Resume();
  // Until the next Start, the calls above have no effect.
  void Stop();
  // As Stop, and if that has not come yet, the time is unknown.
  void Abandon();

  // For when the step's operations have succeeded, and so its GPU is done. Zero if unknown.
  absl::Duration Total() const;

 private:
  struct Span {
    absl::Time begin;
    // Shared with the driver's thread. Negative until that has read the clock.
    std::shared_ptr<std::atomic<int64_t>> nanoseconds;
  };

  void EndSpan() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AfterStream(const Buffer& buffer, std::function<void()> callback)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::vector<Span> spans_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> running_since_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = true;
  std::optional<Buffer> followed_ ABSL_GUARDED_BY(mutex_);

  Gpu* gpu_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Gpu::Stream watcher_ ABSL_GUARDED_BY(mutex_);  // On that one.
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_COMPUTE_TIMER_H_
