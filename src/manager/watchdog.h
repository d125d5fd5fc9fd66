// A ShardDriver's last resort, for when a call of the program's may never return.

#ifndef STAYLINE_MANAGER_WATCHDOG_H_
#define STAYLINE_MANAGER_WATCHDOG_H_

#include <functional>
#include <string>
#include <thread>

#include "absl/time/time.h"

#include "base/mutex.h"

namespace stayline {

// Ends a process that is of no more use to the job and does not end by itself, as when it waits for
// a dead sibling or a hung GPU. Thread-safe.
class Watchdog {
 public:
  enum class Until : uint8_t {
    kDestroyed,  // The program has evidently got control back.
    kExit,       // Even exiting may block.
  };

  // Once armed, it ends the process when there has been no progress, such as in a save, for
  // `limit`.
  Watchdog(std::string replica, absl::Duration limit, std::function<absl::Time()> last_progress);
  ~Watchdog();

  // `event` completes "30s after".
  void Arm(const std::string& event, Until until);
  // Ends the process after `pause`, unless the limit is infinite. `reason` completes "as".
  void EndNow(const std::string& reason, absl::Duration pause) const;

 private:
  const std::string replica_;
  const absl::Duration limit_;
  const std::function<absl::Time()> last_progress_;

  Mutex mutex_;
  std::string event_to_outlast_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_WATCHDOG_H_
