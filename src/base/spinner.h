// For the threads that wait for a peer through shared memory. Each wait has its own.

#ifndef STAYLINE_BASE_SPINNER_H_
#define STAYLINE_BASE_SPINNER_H_

#include <sched.h>

#include <cstdint>

#include "absl/time/time.h"

#include "base/clock.h"

namespace stayline {

// Paces a polling loop. When nothing moves it first polls outright, for a peer that is running;
// then yields between polls, for one that needs this core; and then gives up, so that the caller
// sleeps.
class Spinner {
 public:
  // Where a poll takes system calls, yielding costs no more than another one.
  explicit Spinner(bool polls_are_cheap = true) : busy_polls_(polls_are_cheap ? 32 : 1) {}

  // Call it after each poll. Returns false when it is time to sleep.
  bool Spin(bool moved) {
    idle_polls_ = moved ? 0 : idle_polls_ + 1;
    if (idle_polls_ < busy_polls_) return true;
    if (idle_polls_ == busy_polls_) sleep_at_ = SteadyNow() + kYieldingTime;
    if (SteadyNow() >= sleep_at_) return false;
    sched_yield();
    return true;
  }

 private:
  static constexpr absl::Duration kYieldingTime = absl::Microseconds(100);

  int busy_polls_;
  int64_t idle_polls_ = 0;
  absl::Time sleep_at_;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_SPINNER_H_
