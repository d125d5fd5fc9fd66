// The launchers of a lighthouse's jobs, for `stayline scale`. A launcher listens on no port: it
// calls twice a second with how many replicas it runs, and the answer carries any order. Like all
// that a lighthouse knows, this is rebuilt from those calls after a restart.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_LAUNCHER_TABLE_H_
#define STAYLINE_LIGHTHOUSE_SERVER_LAUNCHER_TABLE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::lighthouse {

// It is called under the server's lock.
class LauncherTable {
 public:
  using StatusOfJob = std::function<protocol::JobStatus(const std::string& job, absl::Time now)>;

  explicit LauncherTable(StatusOfJob status_of) : status_of_(std::move(status_of)) {}

  // The status in the answer may be a quarter of a second old for each 1,000 replicas of the job.
  wire::LauncherReply OnReport(const wire::LauncherReport& report, absl::Time now);

  // Divides `replicas` among the job's launchers, as evenly as the fewest changes allow. Those that
  // no launcher runs count towards it. After an error no launcher has an order.
  absl::StatusOr<wire::ScaleReply> Scale(const std::string& job_name, int replicas, absl::Time now);

 private:
  struct Launcher {
    wire::LauncherReport report;
    absl::Time heard_at;
    wire::ScaleOrder order;  // Its id is 0 if there is none.
  };
  using Launchers = std::map<std::string, Launcher>;  // By name.

  // A job may have a launcher for each replica, so one status answers many of them.
  struct SharedStatus {
    wire::JobStatus job;                                               // With no replicas.
    std::map<std::string, std::vector<wire::ReplicaStatus>> replicas;  // By launcher.
    int replica_count = 0;
    absl::Time expires_at = absl::InfinitePast();
  };
  struct Job {
    Launchers launchers;
    SharedStatus status;
  };

  static SharedStatus Share(const protocol::JobStatus& job, absl::Time now);
  void ForgetSilent(absl::Time now);

  StatusOfJob status_of_;
  std::map<std::string, Job> jobs_;
  absl::Time forget_at_ = absl::InfinitePast();
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_LAUNCHER_TABLE_H_
