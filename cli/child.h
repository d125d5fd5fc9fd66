// How the launcher starts and ends one process of a replica. For the supervisor's thread.

#ifndef STAYLINE_CLI_CHILD_H_
#define STAYLINE_CLI_CHILD_H_

#include <sys/types.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/exit_status.h"
#include "base/fd.h"
#include "base/process_handle.h"

namespace stayline::cli {

// A process in a session of its own, with its output in pipes. Nothing of its process group
// outlives this object. If this process is killed, the group gets SIGTERM.
class Child {
 public:
  // Looks the program up in PATH. `variables` are added to this process's environment.
  static absl::StatusOr<std::unique_ptr<Child>> Spawn(
      const std::vector<std::string>& command, const std::map<std::string, std::string>& variables);

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  // For poll: readable once the process has ended.
  int exit_fd() const { return handle_.fd(); }
  // The reading ends of its standard output and standard error. They do not block.
  int out_fd() const { return out_.get(); }
  int err_fd() const { return err_.get(); }

  // Signals the whole process group. Does nothing after Reap.
  void Signal(int signal) const;

  // Kills what is left of the process group, and returns how the process ended.
  ExitStatus Reap();

 private:
  Child() = default;

  pid_t pid_ = 0;  // 0 once reaped.
  ExitStatus status_;
  ProcessHandle handle_;
  Fd lifeline_;  // The writing end of a pipe whose closing signals the group.
  Fd out_;
  Fd err_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_CHILD_H_
