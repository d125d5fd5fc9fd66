// For the threads that watch something, and must end as soon as their owner does.

#ifndef STAYLINE_BASE_SLEEP_H_
#define STAYLINE_BASE_SLEEP_H_

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "absl/time/time.h"

namespace stayline {

// Sleeps for `span`, up to a year. Returns false, early, if `stop` is stopped.
inline bool SleepFor(absl::Duration span, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(
      lock, stop, absl::ToChronoNanoseconds(std::min(span, absl::Hours(24 * 365))),
      [] { return false; });
  return !stop.stop_requested();
}

}  // namespace stayline

#endif  // STAYLINE_BASE_SLEEP_H_
