#include "base/deferred_deleter.h"

#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/log.h"
#include "base/mutex.h"

namespace stayline {

struct DeferredDeleter::Bin {
  void KeepEmpty() {
    for (;;) {
      std::vector<std::shared_ptr<void>> taken;  // Destroyed after the lock is released.
      const MutexLock lock(mutex);
      while (things.empty() && !closing) changed.Wait(mutex);
      taken.swap(things);
      if (!taken.empty()) continue;
      closed = true;
      changed.NotifyAll();
      return;
    }
  }

  Mutex mutex;
  CondVar changed;
  std::vector<std::shared_ptr<void>> things ABSL_GUARDED_BY(mutex);
  bool closing ABSL_GUARDED_BY(mutex) = false;
  bool closed ABSL_GUARDED_BY(mutex) = false;
};

DeferredDeleter::DeferredDeleter(absl::Duration patience)
    : patience_(patience), bin_(std::make_shared<Bin>()) {}

DeferredDeleter::~DeferredDeleter() {
  if (!thread_.joinable()) return;
  const absl::Time deadline = SteadyNow() + patience_;
  const MutexLock lock(bin_->mutex);
  bin_->closing = true;
  bin_->changed.NotifyAll();
  while (!bin_->closed && bin_->changed.Wait(bin_->mutex, deadline)) {
  }
  if (bin_->closed) {
    thread_.join();
    return;
  }
  LogWarning("freeing a group's memory has not ended after ", absl::FormatDuration(patience_),
             ", and is abandoned; is a kernel stuck?");
  thread_.detach();
}

void DeferredDeleter::Drop(std::shared_ptr<void> thing) {
  if (!thread_.joinable()) thread_ = std::thread(&Bin::KeepEmpty, bin_);
  const MutexLock lock(bin_->mutex);
  bin_->things.push_back(std::move(thing));
  bin_->changed.NotifyAll();
}

}  // namespace stayline
