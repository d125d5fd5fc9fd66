#include "cli/python.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/environment.h"
#include "base/status.h"

namespace stayline::cli {

absl::Status BecomePython(const std::vector<std::string>& arguments) {
  const std::string python = Setting("", kPythonVariable, "python3");
  std::vector<const char*> command = {python.c_str()};
  for (const std::string& argument : arguments) command.push_back(argument.c_str());
  command.push_back(nullptr);
  // A module in the user's folder must not take the place of one that PyTorch imports.
  setenv("PYTHONSAFEPATH", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  execvp(command[0], const_cast<char**>(command.data()));
  return ErrnoError("cannot run " + python, errno);
}

absl::Status Export(std::span<char*> arguments) {
  std::vector<std::string> command = {"-m", "stayline._export"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return Annotate(BecomePython(command), "export needs Stayline's Python package");
}

}  // namespace stayline::cli
