// `stayline export`, which is the Python package's, since only PyTorch can make its tensors.

#ifndef STAYLINE_CLI_EXPORT_H_
#define STAYLINE_CLI_EXPORT_H_

#include <span>

#include "absl/status/status.h"

namespace stayline::cli {

// Replaces this process by $STAYLINE_PYTHON, or else python3. It returns only if that fails.
absl::Status Export(std::span<char*> arguments);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_EXPORT_H_
