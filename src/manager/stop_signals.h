// SIGTERM, SIGHUP and SIGINT, which ask a replica to drain. So does a SIGPIPE for output that
// nobody reads any more.

#ifndef STAYLINE_MANAGER_STOP_SIGNALS_H_
#define STAYLINE_MANAGER_STOP_SIGNALS_H_

#include <sys/types.h>

#include <functional>
#include <thread>

#include "absl/time/time.h"

namespace stayline {

// While any of these lives, the signals do not end the process, though a handler of the program's
// still runs. A second Ctrl-C, and any signal in a forked child, has its usual effect.
class StopSignalWatch {
 public:
  // Each is called once, on a thread of the watch's own.
  struct Callbacks {
    std::function<void(int signal)> on_first;
    std::function<void()> on_second_ctrl_c;
  };

  explicit StopSignalWatch(Callbacks callbacks);
  ~StopSignalWatch();

  // As RenewStopSignalWatch, but cheap to call at each step.
  void Renew();

 private:
  absl::Time renew_at_ = absl::InfinitePast();
  std::jthread thread_;
};

// Gets in front of handlers that the program has installed since. Returns whether there is a watch.
bool RenewStopSignalWatch();

// Whether a watch in this process has had one of the signals, and no second Ctrl-C.
bool IsDrainingForSignal();

// For a process that helps a replica, such as a loader's worker, and has to last through its drain:
// from now on it ends at SIGTERM only if that is from `replica`, and ignores the others.
void LeaveStopSignalsTo(pid_t replica);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_STOP_SIGNALS_H_
