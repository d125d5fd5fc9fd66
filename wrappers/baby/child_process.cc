#include "wrappers/baby/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/exit_status.h"
#include "base/log.h"
#include "base/status.h"
#include "base/wire_version.h"

namespace stayline::baby {
namespace {

// P_PIDFD, which glibc names only from 2.36 on.
constexpr auto kByPidFd = static_cast<idtype_t>(3);

// A fork would have to copy the page tables of a large process, and CUDA does not survive one.
absl::StatusOr<pid_t> Launch(std::string program, int socket) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, kSocketFd);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // NCCL's sockets, for one, are not closed on exec.
  posix_spawn_file_actions_addclosefrom_np(&files, kSocketFd + 1);

  // A signal to the whole process group is the parent's to act on.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  std::string version = absl::StrCat(kWireVersion);
  std::string parent = absl::StrCat(getpid());
  const std::array<char*, 4> argv = {program.data(), version.data(), parent.data(), nullptr};
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, argv[0], &files, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return ErrnoError(absl::StrCat("cannot start '", program, "'"), error);
  return pid;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Spawn(const std::string& program,
                                                                  const Fd& arena) {
  ASSIGN_OR_RETURN(auto sockets, net::Socket::Pair());
  // A new socket has room for these few descriptors, so nothing waits.
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(absl::ZeroDuration(), {}));
  ASSIGN_OR_RETURN(ChildChannel channel,
                   ChildChannel::Create(std::move(sockets.first), arena, waiter));
  ASSIGN_OR_RETURN(const pid_t pid, Launch(program, sockets.second.fd()));
  Fd exit(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (exit.valid()) return std::make_unique<ChildProcess>(pid, std::move(exit), std::move(channel));
  const int error = errno;
  if (error != ESRCH && kill(pid, SIGKILL) == 0) TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  return ErrnoError("cannot watch a process", error);
}

ChildProcess::ChildProcess(pid_t pid, Fd exit, ChildChannel channel)
    : pid_(pid), exit_(std::move(exit)), channel_(std::move(channel)) {}

ChildProcess::~ChildProcess() {
  Kill();
  Reap();
}

void ChildProcess::Kill() const {
  if (getpid() == parent_) syscall(SYS_pidfd_send_signal, exit_.get(), SIGKILL, nullptr, 0);
}

bool ChildProcess::AwaitExit(absl::Time deadline) const {
  std::vector<pollfd> fds = {{exit_.get(), POLLIN}};
  return net::PollUntil(fds, deadline);
}

std::string ChildProcess::Reap() const {
  siginfo_t ending = {};
  // The program may have reaped it, or ignore SIGCHLD.
  if (TEMP_FAILURE_RETRY(waitid(kByPidFd, exit_.get(), &ending, WEXITED)) != 0) return "has ended";
  if (ending.si_code == CLD_EXITED) return ExitStatus{.code = ending.si_status}.ToString();
  return ExitStatus{.signal = ending.si_status}.ToString();
}

void Reap(std::shared_ptr<ChildProcess> child, absl::Duration patience,
          std::shared_ptr<void> in_use) {
  child->Kill();
  if (child->AwaitExit(SteadyNow() + patience)) {
    child->Reap();
    return;
  }
  LogWarning("process ", child->pid(), ", a group's child, has not ended ",
             absl::FormatDuration(patience), " after it was killed, and is abandoned");
  std::thread([child = std::move(child), in_use = std::move(in_use)] { child->Reap(); }).detach();
}

}  // namespace stayline::baby
