#include "cli/export.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/status.h"

namespace stayline::cli {

absl::Status Export(std::span<char*> arguments) {
  std::string python = Environment("STAYLINE_PYTHON");
  if (python.empty()) python = "python3";
  std::vector<const char*> command = {python.c_str(), "-m", "stayline._export"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  command.push_back(nullptr);
  // A module in the user's folder must not take the place of one that PyTorch imports.
  setenv("PYTHONSAFEPATH", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  execvp(command[0], const_cast<char**>(command.data()));
  return ErrnoError("export needs Stayline's Python package, and cannot run " + python, errno);
}

}  // namespace stayline::cli
