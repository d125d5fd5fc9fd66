#include "cli/detach.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "absl/time/clock.h"

#include "base/status.h"

namespace stayline::cli {
namespace {

// Does what SIGTSTP would have done, once the child has had a moment to clear its footer.
void Suspend(pid_t child) {
  absl::SleepFor(absl::Milliseconds(100));
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTSTP);
  raise(SIGTSTP);
  pthread_sigmask(SIG_UNBLOCK, &stop, nullptr);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  kill(child, SIGCONT);
}

}  // namespace

sigset_t PassedOnSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGTSTP, SIGCONT}) {
    // One that nohup has turned off stays off.
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  return signals;
}

absl::StatusOr<std::optional<int>> Detach() {
  sigset_t signals = PassedOnSignals();
  sigaddset(&signals, SIGCHLD);
  sigaddset(&signals, SIGXFSZ);  // A log that cannot grow is no reason to end.
  std::signal(SIGCHLD, SIG_DFL);
  std::signal(SIGPIPE, SIG_IGN);  // Losing the reader of the output must not orphan the job.
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return ErrnoError("cannot start a process", errno);
  if (child == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent) _exit(1);
    return std::nullopt;
  }
  for (;;) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal > 0 && signal != SIGCHLD) kill(child, signal);
    if (signal == SIGTSTP) Suspend(child);
    // The first process of a container has orphans to reap too.
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == child) return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    }
  }
}

}  // namespace stayline::cli
