#include "base/process_handle.h"

#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "base/status.h"

namespace stayline {

ProcessHandle::ProcessHandle(pid_t pid) : fd_(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))) {}

void ProcessHandle::Kill() const { syscall(SYS_pidfd_send_signal, fd(), SIGKILL, nullptr, 0); }

std::optional<ExitStatus> ProcessHandle::Reap() const {
  // P_PIDFD, which glibc names only from 2.36 on.
  constexpr auto kByPidFd = static_cast<idtype_t>(3);
  siginfo_t ending = {};
  if (TEMP_FAILURE_RETRY(waitid(kByPidFd, fd(), &ending, WEXITED)) != 0) return std::nullopt;
  if (ending.si_code == CLD_EXITED) return ExitStatus{.code = ending.si_status};
  return ExitStatus{.signal = ending.si_status};
}

absl::StatusOr<ProcessHandle> AdoptChild(pid_t pid) {
  ProcessHandle handle(pid);
  if (handle.valid()) return handle;
  const int error = errno;
  if (error != ESRCH && kill(pid, SIGKILL) == 0) TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  return ErrnoError("cannot watch a process", error);
}

}  // namespace stayline
