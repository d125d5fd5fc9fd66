// Keeps a job's replicas running on this machine until they are done.

#ifndef STAYLINE_CLI_SUPERVISOR_H_
#define STAYLINE_CLI_SUPERVISOR_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/console.h"
#include "cli/outcome.h"
#include "cli/replica_process.h"

#include "stayline/ids.h"

namespace stayline::cli {

struct SupervisorOptions {
  ReplicaProcessOptions each;
  std::vector<ReplicaName> replicas;
  std::vector<std::string> gpus;  // For each of them, or empty.
  int min_replicas = 1;
  bool warm_restarts = true;
  absl::Duration kill_every = absl::InfiniteDuration();
  std::optional<int> max_kills;
  absl::Duration join_timeout;
  // Asks the lighthouse whether the job has finished. It waits a moment at most.
  std::function<absl::StatusOr<bool>()> ask_lighthouse;
};

// Runs the replicas. No process is left behind. The stop signals must be blocked.
absl::StatusOr<Outcome> Supervise(const SupervisorOptions& options, Console& console);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SUPERVISOR_H_
