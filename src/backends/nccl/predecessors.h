// What a group's failed communicators leave behind: aborts that are still running, which the next
// one is built beside, and a record of how they failed.

#ifndef STAYLINE_BACKENDS_NCCL_PREDECESSORS_H_
#define STAYLINE_BACKENDS_NCCL_PREDECESSORS_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/nccl/launch_thread.h"
#include "base/mutex.h"

namespace stayline::nccl {

// Thread-safe. The destructor waits for the aborts, each until it is abandoned.
class Predecessors {
 public:
  explicit Predecessors(absl::Duration abort_timeout) : abort_timeout_(abort_timeout) {}

  absl::Duration abort_timeout() const { return abort_timeout_; }
  std::shared_ptr<const std::atomic<int>> aborts_running() const { return running_; }

  // Joins a launch thread in the background, or abandons it at the timeout. `group` is for the log.
  void Adopt(std::thread thread, std::shared_ptr<LaunchState> state, const std::string& group);
  // Gives up on a launch thread now, and announces that the GPU hangs.
  static void Abandon(std::thread thread, const absl::Status& report, const std::string& group);
  absl::Status AbortHangs() const;

  // NCCL's network has failed though the host's connections to all peers stand. That may pass; if
  // it keeps happening, it is a fault of this machine's.
  absl::Status OnNetworkError(const absl::Status& error);
  void OnSuccess();

 private:
  const absl::Duration abort_timeout_;
  const std::shared_ptr<std::atomic<int>> running_ = std::make_shared<std::atomic<int>>(0);

  Mutex mutex_;
  int network_errors_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t successes_ ABSL_GUARDED_BY(mutex_) = 0;  // Since the last of them.
  std::vector<std::jthread> joiners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_PREDECESSORS_H_
