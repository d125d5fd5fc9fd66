// For the threads that wait for a GPU. Each wait has its own.

#ifndef STAYLINE_BASE_PACER_H_
#define STAYLINE_BASE_PACER_H_

#include <sched.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "absl/time/time.h"

#include "base/clock.h"

namespace stayline {

// Paces a loop that polls something which cannot wake it, such as a GPU. The longer a wait has
// lasted the longer it sleeps, so it ends about a hundredth late, and a long one costs next to
// nothing.
class Pacer {
 public:
  // How long to sleep before the next poll: not at all at first.
  absl::Duration Next() const {
    const absl::Duration waited = SteadyNow() - start_;
    if (waited < absl::Microseconds(800)) return absl::ZeroDuration();
    return std::min(waited / 128, absl::Milliseconds(1));
  }

  void Pause() const {
    const absl::Duration pause = Next();
    if (pause == absl::ZeroDuration()) sched_yield();
    absl::SleepFor(pause);
  }

 private:
  absl::Time start_ = SteadyNow();
};

}  // namespace stayline

#endif  // STAYLINE_BASE_PACER_H_
