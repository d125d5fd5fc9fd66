#include "checkpoint/spool.h"

#include <algorithm>

#include "base/status.h"

namespace stayline::checkpoint {

absl::Status Spool::Append(Bytes bytes) {
  uint64_t at = 0;
  {
    const MutexLock lock(mutex_);
    at = appended_;
    while (window_.size() >= kWindowBytes && !abandoned_) changed_.Wait(mutex_);
    if (!copy_.has_value() && !abandoned_)
      window_.insert(window_.end(), bytes.begin(), bytes.end());
  }
  if (copy_.has_value()) RETURN_IF_ERROR(copy_->Write(at, bytes));
  const MutexLock lock(mutex_);
  appended_ += bytes.size();
  changed_.NotifyAll();
  return absl::OkStatus();
}

absl::Status Spool::Take(std::vector<std::byte>& bytes) {
  constexpr uint64_t kAtOnce = uint64_t{1} << 20;
  uint64_t at = 0;
  {
    const MutexLock lock(mutex_);
    while ((copy_.has_value() ? taken_ == appended_ : window_.empty()) && !abandoned_) {
      changed_.Wait(mutex_);
    }
    if (abandoned_) return Error(kAborted, "the snapshot was dropped");
    if (!copy_.has_value()) {
      bytes.swap(window_);
      window_.clear();
      changed_.NotifyAll();
      return absl::OkStatus();
    }
    bytes.resize(std::min(kAtOnce, appended_ - taken_));
    at = std::exchange(taken_, taken_ + bytes.size());
  }
  return copy_->Read(at, bytes);
}

void Spool::Abandon() {
  const MutexLock lock(mutex_);
  abandoned_ = true;
  changed_.NotifyAll();
}

}  // namespace stayline::checkpoint
