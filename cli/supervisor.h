// Keeps a job's replicas running on this machine until they are done.

#ifndef STAYLINE_CLI_SUPERVISOR_H_
#define STAYLINE_CLI_SUPERVISOR_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/life.h"

#include "stayline/ids.h"

namespace stayline::cli {

struct SupervisorOptions {
  LifeOptions life;
  std::vector<ReplicaName> replicas;
  int min_replicas = 1;
  absl::Duration kill_every = absl::InfiniteDuration();
  std::optional<int> max_kills;
  absl::Duration join_timeout;
  absl::Duration grace_period;  // From SIGTERM to SIGKILL.
};

// Blocks the signals that stop a run, so that Supervise gets them. Call it before any thread
// starts.
void ReserveStopSignals();

// Runs the replicas, prints the summary, and returns the exit code. No process is left behind.
absl::StatusOr<int> Supervise(const SupervisorOptions& options);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SUPERVISOR_H_
