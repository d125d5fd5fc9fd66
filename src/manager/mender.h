#ifndef STAYLINE_MANAGER_MENDER_H_
#define STAYLINE_MANAGER_MENDER_H_

#include <functional>
#include <optional>
#include <stop_token>
#include <thread>

#include "base/mutex.h"

namespace stayline {

// Stands in for the training thread while that computes. It has no thread until a quorum is
// interrupted, or the step is vetoed.
class Mender {
 public:
  // Finds the next quorum, and returns what will interrupt that; or nothing, if there is none.
  using Mend = std::function<std::optional<std::stop_token>()>;

  Mender(const std::stop_token& interrupted, const std::stop_token& vetoed, Mend mend);
  // Waits for a call of `mend` that has begun.
  ~Mender() { Disarm(); }

  // No call of `mend` begins after this. Returns whether one is running.
  bool Disarm();

 private:
  using Callback = std::stop_callback<std::function<void()>>;

  void Wake();
  void Run();

  const Mend mend_;

  Mutex mutex_;
  CondVar changed_;
  bool due_ ABSL_GUARDED_BY(mutex_) = false;
  bool mending_ ABSL_GUARDED_BY(mutex_) = false;
  bool disarmed_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread thread_;
  Callback on_interruption_;
  Callback on_veto_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_MENDER_H_
