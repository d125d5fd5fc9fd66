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
  // Asks the lighthouse whether the job has finished. It waits a moment at most.
  std::function<absl::StatusOr<bool>()> ask_lighthouse;
};

// How a run has ended.
struct Outcome {
  int exit_code = 0;
  bool finished = false;
  bool signalled = false;
  std::string cause;       // Of any other end than a good one.
  int64_t steps = 0;       // The furthest that a replica of this machine has come.
  int64_t saved_step = 0;  // Of the newest checkpoint that one has written or loaded.
  std::string saved_in;
  std::string figures;  // Lines for the summary.
};

// Runs the replicas. No process is left behind. The stop signals must be blocked.
absl::StatusOr<Outcome> Supervise(const SupervisorOptions& options, Console& console);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SUPERVISOR_H_
