#include "manager/watchdog.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/sleep.h"
#include "base/stacks.h"

namespace stayline {
namespace {

[[noreturn]] void EndProcess(const std::string& replica, const std::string& why,
                             absl::Duration pause = {}) {
  LogWarning("the watchdog ends this process of ", replica, ", ", why,
             "; the stacks below show where it is. If it was only slow, give the Manager a longer "
             "timeout");
  LogAllStacks();
  SleepFor(pause, {});
  _exit(EXIT_FAILURE);
}

std::string Outlasts(absl::Duration limit, const std::string& event) {
  return absl::StrCat("which is still running ", absl::FormatDuration(limit), " after ", event);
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
    EndProcess(replica, Outlasts(limit, event));
  }).detach();
}

void Watchdog::EndNow(const std::string& reason, absl::Duration pause) const {
  if (limit_ != absl::InfiniteDuration()) EndProcess(replica_, "as " + reason, pause);
}

void Watchdog::Arm(const std::string& event, Until until) {
  if (limit_ == absl::InfiniteDuration()) return;
  const MutexLock lock(mutex_);
  if (until == Until::kExit) event_to_outlast_ = event;
  if (thread_.joinable()) return;
  thread_ = std::jthread([this, event](const std::stop_token& stop) {
    for (absl::Duration left = limit_; SleepFor(left, stop);) {
      left = last_progress_() + limit_ - SteadyNow();
      if (left <= absl::ZeroDuration()) EndProcess(replica_, Outlasts(limit_, event));
    }
  });
}

}  // namespace stayline
