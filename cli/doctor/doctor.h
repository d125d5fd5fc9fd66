// `stayline doctor`: checks what first runs trip over, and says how to mend each thing.
// docs/reference/doctor.md lists the checks.

#ifndef STAYLINE_CLI_DOCTOR_DOCTOR_H_
#define STAYLINE_CLI_DOCTOR_DOCTOR_H_

#include <string>

#include "absl/status/statusor.h"

namespace stayline::cli::doctor {

// All but `timeout` describe the job that is to run, as for `stayline run`.
struct Flags {
  int replicas = 1;
  int shards = 1;
  std::string lighthouse;
  std::string checkpoint_dir;
  std::string timeout;  // For each check.
};

// Prints the findings as they come, and returns the exit status: 1 if any is a problem. It forks,
// so the process must have no other thread.
absl::StatusOr<int> Run(const Flags& flags);

}  // namespace stayline::cli::doctor

#endif  // STAYLINE_CLI_DOCTOR_DOCTOR_H_
