// The launcher's standing line to its lighthouses. It tells them how many replicas it runs, and
// hears how the job is and whether `stayline scale` wants another number. Each lighthouse has a
// thread, so one that does not answer holds up nothing.

#ifndef STAYLINE_CLI_LIGHTHOUSE_WATCH_H_
#define STAYLINE_CLI_LIGHTHOUSE_WATCH_H_

#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "client/requests.h"

namespace stayline::cli {

class LighthouseWatch {
 public:
  struct News {
    std::optional<wire::LauncherReply> reply;  // The latest of a lighthouse that serves the job.
    std::optional<wire::ScaleOrder> order;
  };

  LighthouseWatch(const std::vector<client::ReportCall>& lighthouses, wire::LauncherReport report);
  // Tells them that the launcher is gone.
  ~LighthouseWatch() = default;

  void SetReport(wire::LauncherReport report);
  // What has come since the last call.
  News TakeNews();

 private:
  void Watch(const client::ReportCall& call, const std::stop_token& stop);

  Mutex mutex_;
  wire::LauncherReport report_ ABSL_GUARDED_BY(mutex_);
  News news_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_LIGHTHOUSE_WATCH_H_
