// stayline scale. The lighthouse divides the number among the job's launchers, and each starts or
// drains its own replicas: see lighthouse/server/launcher_table.h and resize.h.

#ifndef STAYLINE_CLI_SCALE_H_
#define STAYLINE_CLI_SCALE_H_

#include <string>

#include "absl/status/statusor.h"

namespace stayline::cli {

struct ScaleFlags {
  std::string lighthouse;
  std::string job;
  int replicas = 0;
};

// Returns the text to print.
absl::StatusOr<std::string> Scale(const ScaleFlags& flags);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SCALE_H_
