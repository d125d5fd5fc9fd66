// One of a ShardDriver's sources of events. Thread-safe.

#ifndef STAYLINE_MANAGER_GPU_WATCH_H_
#define STAYLINE_MANAGER_GPU_WATCH_H_

#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "base/subscription.h"
#include "device/hang.h"

namespace stayline {

// Finds out that this process's GPU hangs, while the training thread may be blocked in a call that
// waits for it. When a collective times out, all members see the same; but only on the sick one
// does the work ahead of it never end. It has no thread until there is a suspicion.
class GpuWatch {
 public:
  // `on_hang` is called at most once, on that thread. A stream's work may take `timeout`.
  GpuWatch(absl::Duration timeout, std::function<void(const absl::Status&)> on_hang);
  ~GpuWatch();

  // The others may have given up on this replica, whose GPU may hang with no operation behind it.
  // So the default stream of each is looked at. It does not block.
  void Probe();

 private:
  struct PendingCheck {
    GpuHang hang;
    absl::Time deadline;
  };

  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();
  // Drops the suspicions that have proved wrong, and returns the error of one that has proved
  // right.
  static absl::Status Review(std::vector<PendingCheck>& checks);

  const absl::Duration timeout_;
  const std::function<void(const absl::Status&)> on_hang_;

  Mutex mutex_;
  CondVar changed_;
  std::vector<PendingCheck> heard_ ABSL_GUARDED_BY(mutex_);
  bool probe_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread thread_;
  std::optional<Subscription<GpuHang>> subscription_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_GPU_WATCH_H_
