// `stayline key`, which prints what the dashboard and Prometheus are given in place of the token.

#ifndef STAYLINE_CLI_KEY_H_
#define STAYLINE_CLI_KEY_H_

#include <string>

#include "absl/status/statusor.h"

namespace stayline::cli {

// Returns the line to print. It follows from $STAYLINE_TOKEN, so no lighthouse is asked.
absl::StatusOr<std::string> ReadOnlyKey();

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_KEY_H_
