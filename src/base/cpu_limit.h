// For a thread that works for callers whom nobody has vouched for, and must leave the others time.

#ifndef STAYLINE_BASE_CPU_LIMIT_H_
#define STAYLINE_BASE_CPU_LIMIT_H_

#include <algorithm>
#include <ctime>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"

#include "base/clock.h"

namespace stayline {

// Holds one thread to a fifth of a core, after a burst. Only that thread may use it.
class CpuLimit {
 public:
  // Sleeps for as long as the thread is over its limit.
  void Enforce() {
    timespec clock = {};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &clock);
    const absl::Duration used = absl::DurationFromTimespec(clock);
    const absl::Time now = SteadyNow();
    const absl::Duration earned = (now - std::exchange(checked_at_, now)) / kParts;
    left_ = std::min(kBurst, left_ + earned - (used - std::exchange(used_, used)));
    if (left_ < absl::ZeroDuration()) absl::SleepFor(-left_ * kParts);
  }

  // So much of the thread's time was well spent, and does not count.
  void Refund(absl::Duration time) { left_ += time; }

 private:
  static constexpr int kParts = 5;
  static constexpr absl::Duration kBurst = absl::Milliseconds(250);

  absl::Duration left_ = kBurst;
  absl::Duration used_;
  absl::Time checked_at_ = SteadyNow();
};

}  // namespace stayline

#endif  // STAYLINE_BASE_CPU_LIMIT_H_
