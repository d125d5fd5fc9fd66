// Whether a shard's program is waiting for the job or is busy with work of its own, for the
// heartbeats: see protocol/timing.h.

#ifndef STAYLINE_MANAGER_PROGRAM_ACTIVITY_H_
#define STAYLINE_MANAGER_PROGRAM_ACTIVITY_H_

#include <atomic>
#include <memory>
#include <utility>

#include "base/mutex.h"
#include "manager/open_step.h"

namespace stayline {

// Thread-safe.
class ProgramActivity {
 public:
  // The training thread is in a call of the Manager's while one of these exists.
  class Call {
   public:
    explicit Call(ProgramActivity& activity) : calls_(activity.calls_) { ++calls_; }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { --calls_; }

   private:
    std::atomic<int>& calls_;
  };

  // Null between steps.
  std::shared_ptr<OpenStep> open_step() const {
    const MutexLock lock(mutex_);
    return open_step_;
  }
  void set_open_step(std::shared_ptr<OpenStep> step) {
    const MutexLock lock(mutex_);
    open_step_.swap(step);
  }

  bool waits() const {
    // Under the lock, so that the caller never gets to be the step's last owner.
    const MutexLock lock(mutex_);
    return calls_ > 0 || (open_step_ != nullptr && open_step_->has_pending_operation());
  }

 private:
  std::atomic<int> calls_ = 0;
  mutable Mutex mutex_;
  std::shared_ptr<OpenStep> open_step_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_PROGRAM_ACTIVITY_H_
