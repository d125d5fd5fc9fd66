#include "manager/mender.h"

#include <utility>

namespace stayline {

Mender::Mender(const std::stop_token& interrupted, const std::stop_token& vetoed, Mend mend)
    : mend_(std::move(mend)),
      on_interruption_(interrupted, [this] { Wake(); }),
      on_veto_(vetoed, [this] { Wake(); }) {}

void Mender::Wake() {
  const MutexLock lock(mutex_);
  if (disarmed_) return;
  due_ = true;
  changed_.NotifyAll();
  if (!thread_.joinable()) thread_ = std::jthread([this] { Run(); });
}

bool Mender::Disarm() {
  const MutexLock lock(mutex_);
  disarmed_ = true;
  changed_.NotifyAll();
  return mending_;
}

void Mender::Run() {
  std::optional<Callback> on_next;
  for (;;) {
    {
      const MutexLock lock(mutex_);
      while (!due_ && !disarmed_) changed_.Wait(mutex_);
      if (disarmed_) return;
      due_ = false;
      mending_ = true;
    }
    const std::optional<std::stop_token> next = mend_();
    {
      const MutexLock lock(mutex_);
      mending_ = false;
    }
    if (!next.has_value()) return;
    on_next.emplace(*next, [this] { Wake(); });
  }
}

}  // namespace stayline
