// Keeps a job's replicas running on this machine until they are done. It is one loop that waits for
// processes, events and signals. The decisions and the telling are elsewhere:
//
//   restarts.h, fault_injector.h, resize.h   who is restarted, killed, added or drained
//   run_record.h, event_file.h               what is counted, and what is kept for the report
//   narrator.h, live_view.h                  what the user sees

#ifndef STAYLINE_CLI_SUPERVISOR_H_
#define STAYLINE_CLI_SUPERVISOR_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/console.h"
#include "cli/event_file.h"
#include "cli/outcome.h"
#include "cli/replica_process.h"

#include "client/requests.h"

namespace stayline::cli {

struct SupervisorOptions {
  ReplicaProcessOptions each;
  std::string stem;  // Replicas are STEM-0, STEM-1 and so on.
  int replicas = 1;
  // How far `stayline scale` may go, and why no further.
  int most_replicas = 1;
  std::string limit;
  std::vector<std::string> gpus;  // The replicas take these in turn. It may be empty.
  int min_replicas = 1;           // That this launcher alone must have.
  int job_min_replicas = 1;
  bool warm_restarts = true;
  absl::Duration kill_every = absl::InfiniteDuration();
  std::optional<int> max_kills;
  absl::Duration join_timeout;
  // Asks the lighthouse whether the job has finished. It waits a moment at most.
  std::function<absl::StatusOr<bool>()> ask_lighthouse;
  std::vector<client::ReportCall> lighthouses;
};

// Runs the replicas. No process is left behind. It is for the process that Detach has started.
absl::StatusOr<Outcome> Supervise(const SupervisorOptions& options, Console& console,
                                  EventFile& events);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SUPERVISOR_H_
