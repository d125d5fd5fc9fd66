// What the launcher and a Baby group say of a child that has ended.

#ifndef STAYLINE_BASE_EXIT_STATUS_H_
#define STAYLINE_BASE_EXIT_STATUS_H_

#include <string>

namespace stayline {

// How a process ended.
struct ExitStatus {
  int code = 0;    // What it gave to exit, if `signal` is 0.
  int signal = 0;  // What killed it.

  bool ok() const { return code == 0 && signal == 0; }
  // "exited with status 3" or "was killed by SIGKILL".
  std::string ToString() const;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_EXIT_STATUS_H_
