// The check of Python and its packages, which hands its process over to python_check.py. That
// script is a part of this program, so that it also runs where the package is missing or broken.

#include "cli/python.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "cli/doctor/checks.h"

#include "base/environment.h"
#include "base/fd.h"
#include "base/status.h"
#include "python_check_source.h"

namespace stayline::cli::doctor {

void CheckPython(const Flags& /*flags*/, const Findings& findings) {
  // Imports are noisy, and the findings have a pipe of their own.
  const Fd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(null.get(), fd);
  fcntl(findings.fd(), F_SETFD, 0);
  const absl::Status failure =
      BecomePython({"-B", "-c", k_python_check_py, absl::StrCat(findings.fd()), STAYLINE_VERSION,
                    STAYLINE_REQUIREMENTS});
  if (Environment(kPythonVariable).empty()) {
    return findings.Note(failure.message(),
                         "C++ programs need none. To check another, name it in STAYLINE_PYTHON.");
  }
  findings.Problem(failure.message(), "Correct or unset STAYLINE_PYTHON.");
}

}  // namespace stayline::cli::doctor
