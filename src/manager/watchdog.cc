#include "manager/watchdog.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/sleep.h"

namespace stayline {
namespace {

[[noreturn]] void EndProcess(const std::string& replica, absl::Duration limit,
                             const std::string& event) {
  LogWarning("the watchdog ends this process of ", replica, ", which is still running ",
             absl::FormatDuration(limit), " after ", event);
  _exit(EXIT_FAILURE);
}

}  // namespace

Watchdog::Watchdog(std::string replica, absl::Duration limit,
                   std::function<absl::Time()> last_progress)
    : replica_(std::move(replica)), limit_(limit), last_progress_(std::move(last_progress)) {}

Watchdog::~Watchdog() {
  const MutexLock lock(mutex_);
  if (event_to_outlast_.empty()) return;
  std::thread([replica = replica_, limit = limit_, event = event_to_outlast_] {
    SleepFor(limit, {});
    EndProcess(replica, limit, event);
  }).detach();
}

void Watchdog::Arm(const std::string& event, Until until) {
  if (limit_ == absl::InfiniteDuration()) return;
  const MutexLock lock(mutex_);
  if (until == Until::kExit) event_to_outlast_ = event;
  if (thread_.joinable()) return;
  thread_ = std::jthread([this, event](const std::stop_token& stop) {
    for (absl::Duration left = limit_; SleepFor(left, stop);) {
      left = last_progress_() + limit_ - SteadyNow();
      if (left <= absl::ZeroDuration()) EndProcess(replica_, limit_, event);
    }
  });
}

}  // namespace stayline
