// How the launcher starts and ends one process of a replica. For the supervisor's thread.

#ifndef STAYLINE_CLI_CHILD_H_
#define STAYLINE_CLI_CHILD_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "base/exit_status.h"
#include "base/fd.h"
#include "base/process_handle.h"

namespace stayline::cli {

using Variables = std::map<std::string, std::string>;

enum class Streams : uint8_t {
  kPipes,     // Its output is in two pipes, and it has no input.
  kInput,     // The same, but it has this process's standard input.
  kTerminal,  // It has that, and all of its output goes to one pseudo-terminal.
};

// A process in a session of its own. Nothing of its process group
// outlives this object. If this process is killed, the group gets SIGTERM.
class Child {
 public:
  // Looks the program up in PATH. `variables` are added to this process's environment.
  static absl::StatusOr<std::unique_ptr<Child>> Spawn(const std::vector<std::string>& command,
                                                      const Variables& variables,
                                                      Streams streams = Streams::kPipes);

  // The new process's ends of the pipes, as descriptors of this process.
  struct Ends {
    int out;
    int err;
    int lifeline;
  };
  using Start = absl::FunctionRef<absl::StatusOr<pid_t>(const Ends&)>;
  // For a process that a descendant forks. `start` returns it once it is an orphan, and has set
  // itself up as Spawn would have.
  static absl::StatusOr<std::unique_ptr<Child>> Adopt(Start start, Streams streams);
  // Reaps other orphans that happened to come to this process during an Adopt, if they have ended.
  static void ReapStrays();

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  // For poll: readable once the process has ended.
  int exit_fd() const { return handle_.fd(); }
  // The reading ends of its standard output and standard error. They do not block. With
  // kTerminal the second is negative.
  int out_fd() const { return out_.get(); }
  int err_fd() const { return err_.get(); }

  Streams streams() const { return streams_; }
  // With kTerminal: gives that the size of the user's, and tells the process if it has changed.
  void FitTerminal() const;

  // Signals the whole process group. Does nothing after Reap.
  void Signal(int signal) const;

  // Kills what is left of the process group, and returns how the process ended.
  ExitStatus Reap();

 private:
  Child() = default;
  static absl::StatusOr<std::unique_ptr<Child>> Create(Start start, Streams streams);

  pid_t pid_ = 0;  // 0 once reaped.
  Streams streams_ = Streams::kPipes;
  ExitStatus status_;
  ProcessHandle handle_;
  Fd lifeline_;  // The writing end of a pipe whose closing signals the group.
  Fd out_;
  Fd err_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_CHILD_H_
