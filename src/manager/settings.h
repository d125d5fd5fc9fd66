// ManagerOptions with the environment's defaults filled in, and checked.

#ifndef STAYLINE_MANAGER_SETTINGS_H_
#define STAYLINE_MANAGER_SETTINGS_H_

#include <string>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "stayline/manager.h"

namespace stayline {

// Nothing in the result is left to a default, except that `checkpoints.every` and `watchdog` are
// infinite for never.
absl::StatusOr<ManagerOptions> Resolve(ManagerOptions options);

// For resolved options.
protocol::Hello IdentityOf(const ManagerOptions& options);
// Whether the job is to start from the state of replica 0, and this is another.
bool AwaitsFirstReplica(const ManagerOptions& options);
// Those of them in which the shards of a replica must not differ.
std::string SharedSettings(const ManagerOptions& options);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_SETTINGS_H_
