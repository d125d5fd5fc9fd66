// A process, by a descriptor that keeps its id from passing to a stranger. The launcher and a Baby
// group both watch, kill and reap their children through this.

#ifndef STAYLINE_BASE_PROCESS_HANDLE_H_
#define STAYLINE_BASE_PROCESS_HANDLE_H_

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"

#include "base/exit_status.h"
#include "base/fd.h"

namespace stayline {

// Thread-safe.
class ProcessHandle {
 public:
  ProcessHandle() = default;
  // If that fails it is not valid, and errno says why.
  explicit ProcessHandle(pid_t pid);

  bool valid() const { return fd_.valid(); }
  // For poll: readable once the process has ended.
  int fd() const { return fd_.get(); }

  // Does nothing once it has ended.
  void Kill() const;
  // Waits for the end of a child. Gives nothing if that has been reaped already, as a program may
  // do for all children of its process.
  std::optional<ExitStatus> Reap() const;

 private:
  Fd fd_;
};

// For a child that has just been started. If it cannot be watched, it is killed and reaped.
absl::StatusOr<ProcessHandle> AdoptChild(pid_t pid);

}  // namespace stayline

#endif  // STAYLINE_BASE_PROCESS_HANDLE_H_
