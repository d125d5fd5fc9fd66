// The launcher is two processes, so that killing the one which the user sees loses no work.

#ifndef STAYLINE_CLI_DETACH_H_
#define STAYLINE_CLI_DETACH_H_

#include <csignal>
#include <optional>

#include "absl/status/statusor.h"

namespace stayline::cli {

// Those that stop a run; and SIGTSTP and SIGCONT, around the time for which Ctrl-Z stops the
// parent.
sigset_t PassedOnSignals();

// Forks, and so must be called before any thread starts. The child gets nothing back, and goes on
// in a session of its own with those signals blocked. The parent passes them on until the child
// ends, and gets its exit code. If the parent is killed, the child gets SIGTERM.
absl::StatusOr<std::optional<int>> Detach();

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_DETACH_H_
