// The library's one source of time for deadlines.

#ifndef STAYLINE_BASE_CLOCK_H_
#define STAYLINE_BASE_CLOCK_H_

#include <chrono>

#include "absl/time/time.h"

namespace stayline {

// The time on a clock that never jumps. All deadlines inside the library are on this clock; its
// epoch is arbitrary, so do not mix it with absl::Now().
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace stayline

#endif  // STAYLINE_BASE_CLOCK_H_
