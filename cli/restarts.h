// What becomes of a replica that has died. RestartPolicy judges its own deaths; this also looks at
// the others', to tell a fault of the program from one of the replica or its machine.

#ifndef STAYLINE_CLI_RESTARTS_H_
#define STAYLINE_CLI_RESTARTS_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "cli/slot.h"

namespace stayline::cli {

struct RestartPlan {
  std::optional<absl::Duration> delay = {};  // Empty if the replica is not to be restarted.
  std::string stop_job = {};                 // Why none is, if that is so.
};

// `process` is the slot's last, or null if none could be started.
RestartPlan PlanRestart(const Slots& slots, Slot& slot, const ReplicaProcess* process, int shards);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RESTARTS_H_
