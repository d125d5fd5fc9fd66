// Hands a command over to Python: `stayline export`, since only PyTorch can make its tensors, and
// the part of `stayline doctor` that examines the packages.

#ifndef STAYLINE_CLI_PYTHON_H_
#define STAYLINE_CLI_PYTHON_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace stayline::cli {

// Names the interpreter; by default python3. The wheel's command sets it to its own.
inline constexpr const char* kPythonVariable = "STAYLINE_PYTHON";

// Each replaces this process by that interpreter, and returns only if that fails.
absl::Status BecomePython(const std::vector<std::string>& arguments);
absl::Status Export(std::span<char*> arguments);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_PYTHON_H_
