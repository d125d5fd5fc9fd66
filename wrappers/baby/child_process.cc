#include "wrappers/baby/child_process.h"

#include <fcntl.h>
#include <spawn.h>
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

// A fork would have to copy the page tables of a large process, and CUDA does not survive one.
absl::StatusOr<pid_t> Launch(std::string program, int socket) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, kSocketFd);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);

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
  ASSIGN_OR_RETURN(ProcessHandle handle, AdoptChild(pid));
  return std::make_unique<ChildProcess>(pid, std::move(handle), std::move(channel));
}

ChildProcess::ChildProcess(pid_t pid, ProcessHandle handle, ChildChannel channel)
    : pid_(pid), handle_(std::move(handle)), channel_(std::move(channel)) {}

ChildProcess::~ChildProcess() {
  Kill();
  Reap();
}

void ChildProcess::Kill() const {
  if (getpid() == parent_) handle_.Kill();
}

bool ChildProcess::AwaitExit(absl::Time deadline) const {
  std::vector<pollfd> fds = {{exit_fd(), POLLIN}};
  return net::PollUntil(fds, deadline);
}

std::string ChildProcess::Reap() const {
  const std::optional<ExitStatus> ending = handle_.Reap();
  return ending.has_value() ? ending->ToString() : "has ended";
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
