#include "cli/lighthouse_watch.h"

#include <utility>

#include "base/sleep.h"

namespace stayline::cli {
namespace {

constexpr absl::Duration kReportEvery = absl::Milliseconds(500);
constexpr absl::Duration kReportTimeout = absl::Seconds(5);
constexpr absl::Duration kLastReportTimeout = absl::Milliseconds(200);

}  // namespace

LighthouseWatch::LighthouseWatch(const std::vector<client::ReportCall>& lighthouses,
                                 wire::LauncherReport report)
    : report_(std::move(report)) {
  for (const client::ReportCall& call : lighthouses) {
    threads_.emplace_back([this, call](const std::stop_token& stop) { Watch(call, stop); });
  }
}

void LighthouseWatch::SetReport(wire::LauncherReport report) {
  const MutexLock lock(mutex_);
  report_ = std::move(report);
}

LighthouseWatch::News LighthouseWatch::TakeNews() {
  const MutexLock lock(mutex_);
  return std::exchange(news_, {});
}

void LighthouseWatch::Watch(const client::ReportCall& call, const std::stop_token& stop) {
  wire::LauncherReport report;
  do {
    {
      const MutexLock lock(mutex_);
      report = report_;
    }
    if (const auto reply = call(report, kReportTimeout, stop); reply.ok()) {
      const MutexLock lock(mutex_);
      if (reply->has_order()) news_.order = reply->order();
      if (!reply->job().replicas().empty() || reply->other_replicas() > 0) news_.reply = *reply;
    }
    SleepFor(kReportEvery, stop);
  } while (!stop.stop_requested());
  report.set_replicas(0);
  call(report, kLastReportTimeout, {}).IgnoreError();
}

}  // namespace stayline::cli
