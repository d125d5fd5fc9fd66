// The launchers of a lighthouse's jobs, for `stayline scale`. A launcher listens on no port: it
// calls twice a second with how many replicas it runs, and the answer carries any order. Like all
// that a lighthouse knows, this is rebuilt from those calls after a restart.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_LAUNCHER_TABLE_H_
#define STAYLINE_LIGHTHOUSE_SERVER_LAUNCHER_TABLE_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::lighthouse {

// It is called under the server's lock.
class LauncherTable {
 public:
  // `job` is the one that the launcher has named, as the lighthouse sees it.
  wire::LauncherReply OnReport(const wire::LauncherReport& report, const protocol::JobStatus& job,
                               absl::Time now);

  // Divides `replicas` among the job's launchers, as evenly as the fewest changes allow. Those that
  // no launcher runs count towards it. After an error no launcher has an order.
  absl::StatusOr<wire::ScaleReply> Scale(int replicas, const protocol::JobStatus& job,
                                         absl::Time now);

 private:
  struct Launcher {
    wire::LauncherReport report;
    absl::Time heard_at;
    wire::ScaleOrder order;  // Its id is 0 if there is none.
  };
  using Launchers = std::map<std::string, Launcher>;  // By name.

  void ForgetSilent(absl::Time now);

  std::map<std::string, Launchers> jobs_;
  absl::Time forget_at_ = absl::InfinitePast();
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_LAUNCHER_TABLE_H_
