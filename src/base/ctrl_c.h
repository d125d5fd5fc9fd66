// Shared by the launcher and the Manager, so that both take the same Ctrl-C for a second one.

#ifndef STAYLINE_BASE_CTRL_C_H_
#define STAYLINE_BASE_CTRL_C_H_

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace stayline {

// Tells a person's second Ctrl-C from one SIGINT that arrives twice, as it does when a wrapper
// passes on what the terminal has sent to both. It may be used in a signal handler.
class CtrlC {
 public:
  // Returns whether this is a second one.
  bool OnSigint() {
    constexpr int64_t kEchoMillis = 150;
    const int64_t now = absl::ToUnixMillis(SteadyNow());
    int64_t first = 0;
    return !first_at_.compare_exchange_strong(first, now) && now >= first + kEchoMillis;
  }

  void Reset() { first_at_ = 0; }

 private:
  std::atomic<int64_t> first_at_ = 0;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_CTRL_C_H_
