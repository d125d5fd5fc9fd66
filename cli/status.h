// stayline status

#ifndef STAYLINE_CLI_STATUS_H_
#define STAYLINE_CLI_STATUS_H_

#include <string>

#include "absl/status/statusor.h"

namespace stayline::cli {

struct StatusFlags {
  std::string lighthouse;
  std::string job;
  bool json = false;
};

// Returns the text to print.
absl::StatusOr<std::string> Status(const StatusFlags& flags);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_STATUS_H_
