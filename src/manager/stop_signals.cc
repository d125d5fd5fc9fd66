#include "manager/stop_signals.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <stop_token>
#include <utility>

#include "base/ctrl_c.h"
#include "base/mutex.h"

namespace stayline {
namespace {

constexpr std::array kSignals = {SIGHUP, SIGINT, SIGPIPE, SIGTERM};

// What the handler uses, which may outlast the last watch.
std::atomic<uint32_t> changes = 0;  // A futex.
std::atomic<pid_t> owner = 0;
std::atomic<pid_t> owner_of_helper = 0;
std::atomic<int> received = 0;
std::atomic<bool> insisted = false;
std::atomic<bool> output_lost = false;
CtrlC ctrl_c;
std::array<struct sigaction, SIGTERM + 1> previous;  // Written only while another is installed.
std::array<std::atomic<bool>, SIGTERM + 1> passing_on;

Mutex mutex;
int watches ABSL_GUARDED_BY(mutex) = 0;

void Wake() {
  ++changes;
  syscall(SYS_futex, &changes, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// Returns false if `stop` comes first.
bool Await(bool (*condition)(), const std::stop_token& stop) {
  const std::stop_callback wake(stop, Wake);
  for (;;) {
    const uint32_t seen = changes;
    if (stop.stop_requested() || condition()) return !stop.stop_requested();
    syscall(SYS_futex, &changes, FUTEX_WAIT_PRIVATE, seen, nullptr);
  }
}

// Once the terminal or the launcher is gone, printing would end the program before it has saved.
void DiscardUnreadOutput() {
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    pollfd output = {stream, POLLOUT};
    if (poll(&output, 1, 0) != 1 || (output.revents & (POLLERR | POLLHUP)) == 0) continue;
    output_lost = true;
    const int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(null, stream);
    close(null);
  }
}

void PassOn(int signal, siginfo_t* info, void* context, bool may_end) {
  const struct sigaction& next = previous.at(signal);
  if (next.sa_handler == SIG_DFL && may_end) {
    std::signal(signal, SIG_DFL);
    raise(signal);
  }
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) return;
  // That handler may pass the signal on to this one in turn.
  if (passing_on.at(signal).exchange(true)) return;
  if ((next.sa_flags & SA_SIGINFO) != 0) {
    next.sa_sigaction(signal, info, context);
  } else {
    next.sa_handler(signal);
  }
  passing_on.at(signal) = false;
}

void OnSignal(int signal, siginfo_t* info, void* context) {
  const int saved = errno;
  bool ours = getpid() == owner;
  if (ours) DiscardUnreadOutput();
  // A launcher that dies closes the output at some time before or after its SIGTERM. Any other
  // broken pipe is the program's own business.
  ours &= signal != SIGPIPE || output_lost;
  const bool second = ours && signal == SIGINT && ctrl_c.OnSigint();
  if (ours) {
    received = signal;
    if (second) insisted = true;
    Wake();
  }
  PassOn(signal, info, context, !ours || second);
  errno = saved;
}

void Install() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  for (const int signal : kSignals) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    // One that nohup or a shell has turned off stays off.
    if (action.sa_sigaction == OnSignal || (action.sa_handler == SIG_IGN && signal != SIGTERM)) {
      continue;
    }
    previous.at(signal) = action;
    action.sa_sigaction = OnSignal;
    action.sa_flags = SA_SIGINFO | SA_RESTART | (action.sa_flags & SA_ONSTACK);
    sigaction(signal, &action, nullptr);
  }
}

void Uninstall() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  for (const int signal : kSignals) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (action.sa_sigaction == OnSignal) sigaction(signal, &previous.at(signal), nullptr);
  }
}

}  // namespace

StopSignalWatch::StopSignalWatch(Callbacks callbacks) {
  const MutexLock lock(mutex);
  if (owner.exchange(getpid()) != getpid()) watches = 0;
  if (watches++ == 0) {
    received = 0;
    insisted = false;
    ctrl_c.Reset();
  }
  Install();
  thread_ = std::jthread([callbacks = std::move(callbacks)](const std::stop_token& stop) {
    if (!Await([] { return received != 0; }, stop)) return;
    callbacks.on_first(received);
    if (Await([] { return insisted.load(); }, stop)) callbacks.on_second_ctrl_c();
  });
}

StopSignalWatch::~StopSignalWatch() {
  thread_ = {};
  const MutexLock lock(mutex);
  // A signal that has come once may well come again, while the program ends.
  if (--watches == 0 && received == 0) Uninstall();
}

void StopSignalWatch::Renew() {
  const absl::Time now = SteadyNow();
  if (now < renew_at_) return;
  renew_at_ = now + absl::Milliseconds(1);
  RenewStopSignalWatch();
}

bool RenewStopSignalWatch() {
  const MutexLock lock(mutex);
  if (watches > 0) Install();
  return watches > 0;
}

bool IsDrainingForSignal() { return owner == getpid() && received != 0 && !insisted; }

void LeaveStopSignalsTo(pid_t replica) {
  owner_of_helper = replica;
  struct sigaction action = {};
  action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
    if (signal == SIGTERM && info->si_pid == owner_of_helper) _exit(0);
  };
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : kSignals) sigaction(signal, &action, nullptr);
}

}  // namespace stayline
