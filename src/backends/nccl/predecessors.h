// What a group's failed communicators leave behind: aborts that are still running, which the next
// one is built beside, and a record of how they failed.

#ifndef STAYLINE_BACKENDS_NCCL_PREDECESSORS_H_
#define STAYLINE_BACKENDS_NCCL_PREDECESSORS_H_

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/nccl/launch_thread.h"
#include "base/mutex.h"

namespace stayline::nccl {

// Thread-safe. The destructor waits for the aborts, each up to the abort timeout.
class Predecessors {
 public:
  explicit Predecessors(absl::Duration abort_timeout) : abort_timeout_(abort_timeout) {}

  absl::Duration abort_timeout() const { return abort_timeout_; }
  std::shared_ptr<const std::atomic<int>> aborts_running() const { return running_; }

  // Joins a launch thread whose kernels have ended, in the background. Its abort counts as running
  // up to the abort timeout. It is abandoned only `patience` later, since it has to wait for
  // whatever else the GPU does. `group` is for the log.
  void Adopt(std::thread thread, std::shared_ptr<LaunchState> state, const std::string& group,
             absl::Duration patience);
  // Gives up on a launch thread now, and announces that the GPU hangs.
  static void Abandon(std::thread thread, const absl::Status& report, const std::string& group);
  static absl::Status AbortHangs(absl::Duration waited);

  // NCCL's network has failed though the host's connections to all peers stand. That may pass; if
  // it keeps happening, it is a fault of this machine's.
  // In a set-up it is rather that of a newcomer, if this rank has had a success with peers before.
  absl::Status OnNetworkError(const absl::Status& error, bool in_set_up);
  void OnSuccess();

 private:
  struct Joiner {
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  const absl::Duration abort_timeout_;
  const std::shared_ptr<std::atomic<int>> running_ = std::make_shared<std::atomic<int>>(0);

  Mutex mutex_;
  int network_errors_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t successes_ ABSL_GUARDED_BY(mutex_) = 0;  // Since the last of them.
  bool has_succeeded_ ABSL_GUARDED_BY(mutex_) = false;
  std::list<Joiner> joiners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_PREDECESSORS_H_
