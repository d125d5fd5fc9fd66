#include "cli/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <set>
#include <utility>

#include "cli/pipe.h"
#include "cli/terminal.h"

#include "base/status.h"

namespace stayline::cli {
namespace {

// Above the descriptors that shell scripts use for themselves.
constexpr int kLifelineFd = 100;

// The processes that a Child stands for.
std::set<pid_t>& Unreaped() {
  static auto* const pids = new std::set<pid_t>();
  return *pids;
}

std::vector<std::string> EnvironmentWith(const Variables& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> PointersTo(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between vfork and exec, in the parent's memory and beside its other threads: no allocation.
// posix_spawn would do all of this, except for tying the child's life to its parent's. For a warm
// start, warm/process_identity.py does the same.
[[noreturn]] void BecomeChild(pid_t parent, char** argv, char** envp, int out, int err,
                              int lifeline, int report, Streams streams) {
  setsid();
  // Unlike the parent-death signal, this reaches what a wrapper script starts.
  fcntl(lifeline, F_SETOWN, -getpid());
  fcntl(lifeline, F_SETSIG, SIGTERM);
  fcntl(lifeline, F_SETFL, O_ASYNC);
  fcntl(lifeline, F_DUPFD, kLifelineFd);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != parent) _exit(1);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  signal(SIGPIPE, SIG_DFL);
  const int null = streams == Streams::kPipes ? open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;
  if (null >= 0) dup2(null, STDIN_FILENO);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  execvpe(argv[0], argv, envp);
  const int error = errno;
  _exit(write(report, &error, sizeof(error)) > 0 ? 127 : 126);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Child>> Child::Create(Start start, Streams streams) {
  const bool is_terminal = streams == Streams::kTerminal;
  ASSIGN_OR_RETURN(Pipe out, is_terminal ? Pipe::OpenTerminal(TerminalSize()) : Pipe::Open());
  ASSIGN_OR_RETURN(Pipe err, is_terminal ? absl::StatusOr<Pipe>(Pipe()) : Pipe::Open());
  ASSIGN_OR_RETURN(Pipe lifeline, Pipe::Open());
  ASSIGN_OR_RETURN(const pid_t pid, start({out.writer.get(), (is_terminal ? out : err).writer.get(),
                                           lifeline.reader.get()}));
  std::unique_ptr<Child> child(new Child());
  ASSIGN_OR_RETURN(child->handle_, AdoptChild(pid));
  child->pid_ = pid;
  child->streams_ = streams;
  child->out_ = std::move(out.reader);
  child->err_ = std::move(err.reader);
  child->lifeline_ = std::move(lifeline.writer);
  Unreaped().insert(pid);
  return child;
}

absl::StatusOr<std::unique_ptr<Child>> Child::Spawn(const std::vector<std::string>& command,
                                                    const Variables& variables, Streams streams) {
  std::vector<std::string> arguments = command;
  std::vector<std::string> environment = EnvironmentWith(variables);
  std::vector<char*> argv = PointersTo(arguments);
  std::vector<char*> envp = PointersTo(environment);
  ASSIGN_OR_RETURN(Pipe report, Pipe::Open());
  const auto start = [&](const Ends& ends) -> absl::StatusOr<pid_t> {
    const pid_t parent = getpid();
    // A fork would copy the mappings of all replicas' status pages, and run the fork handlers.
    const pid_t pid = vfork();  // NOLINT(*vfork,bugprone-unsafe-functions)
    if (pid < 0) return ErrnoError("cannot start a process", errno);
    if (pid == 0) {
      // NOLINTNEXTLINE(clang-analyzer-unix.Vfork)
      BecomeChild(parent, argv.data(), envp.data(), ends.out, ends.err, ends.lifeline,
                  report.writer.get(), streams);
    }
    return pid;
  };
  ASSIGN_OR_RETURN(std::unique_ptr<Child> child, Create(start, streams));

  // A successful exec closes the pipe with nothing in it.
  report.writer = Fd();
  fcntl(report.reader.get(), F_SETFL, 0);
  int error = 0;
  if (TEMP_FAILURE_RETRY(read(report.reader.get(), &error, sizeof(error))) > 0) {
    const char* const advice = command[0].ends_with(".py")
                                   ? "; put `python` before the script's name"
                                   : "; give a program that is on PATH, or its path";
    const absl::Status failure = ErrnoError(absl::StrCat("cannot run '", command[0], "'"), error);
    return error == ENOENT || error == EACCES ? WithSuffix(failure, advice) : failure;
  }
  return child;
}

// Only for so long, or what the replicas leave behind would be the launcher's and not init's.
absl::StatusOr<std::unique_ptr<Child>> Child::Adopt(Start start, Streams streams) {
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) return ErrnoError("cannot adopt a process", errno);
  absl::StatusOr<std::unique_ptr<Child>> child = Create(start, streams);
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  return child;
}

void Child::ReapStrays() {
  for (;;) {
    siginfo_t ended = {};
    waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT);
    if (ended.si_pid == 0 || Unreaped().contains(ended.si_pid)) return;
    waitpid(ended.si_pid, nullptr, 0);
  }
}

Child::~Child() { Reap(); }

void Child::Signal(int signal) const {
  if (pid_ != 0) kill(-pid_, signal);
}

// The kernel would tell only a session whose controlling terminal this is.
void Child::FitTerminal() const {
  winsize own = {};
  if (streams_ != Streams::kTerminal || ioctl(out_.get(), TIOCGWINSZ, &own) != 0) return;
  const winsize size = TerminalSize();
  if (size.ws_col == own.ws_col && size.ws_row == own.ws_row) return;
  ioctl(out_.get(), TIOCSWINSZ, &size);
  Signal(SIGWINCH);
}

ExitStatus Child::Reap() {
  if (pid_ == 0) return status_;
  // Until the process is waited for, its id cannot pass to a stranger.
  handle_.Kill();
  Signal(SIGKILL);
  status_ = handle_.Reap().value_or(ExitStatus());
  Unreaped().erase(std::exchange(pid_, 0));
  return status_;
}

}  // namespace stayline::cli
