// The dashboard's view of a lighthouse, which the server implements.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_MONITOR_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_MONITOR_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "lighthouse/quorum/job_history.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// What an operator can see of a running lighthouse, and do to it. Any thread may call it.
class Monitor {
 public:
  virtual ~Monitor() = default;

  // In the order of their names.
  virtual std::vector<protocol::JobStatus> Status() = 0;
  // Empty if there is no such job.
  virtual std::optional<Timeline> TimelineOf(const std::string& job, absl::Time since) = 0;
  // Returns the replicas that it has told.
  virtual absl::StatusOr<std::vector<ReplicaName>> Dismiss(
      const protocol::DismissRequest& request) = 0;
  // How long ago the rules last looked at the clock. Unlike the others, it never waits for them.
  virtual absl::Duration lag() const = 0;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_MONITOR_H_
