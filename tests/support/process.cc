#include "tests/support/process.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/pipe.h"

#include "base/random.h"
#include "net/waiter.h"
#include "tests/support/matchers.h"

namespace stayline::test {
namespace {

// From two pipes, lines would not always be read in the order in which they were written.
std::vector<std::string> IntoOnePipe(std::vector<std::string> command, const Variables& variables) {
  if (!absl::StrContains(command[0], '/')) command[0] = Program(command[0]);
  // They are not for the shell, which could not load what LD_PRELOAD names.
  for (const auto& [name, value] : variables)
    command.insert(command.begin(), absl::StrCat(name, "=", value));
  command.insert(command.begin(), {"/bin/sh", "-c", R"(exec env "$@" 2>&1)", "sh"});
  return command;
}

}  // namespace

Process::Process(std::vector<std::string> command, const Variables& variables)
    : name_(absl::StrJoin(command, " ")),
      child_(Must(cli::Child::Spawn(IntoOnePipe(std::move(command), variables), {}))),
      collector_([this] { Collect(); }) {}

Process::~Process() {
  Signal(SIGKILL);
  collector_.join();
  if (testing::Test::HasFailure() || std::uncaught_exceptions() > 0) {
    std::cerr << "---- " << name_ << "\n" << output();
  }
}

std::string Process::output() const {
  const MutexLock lock(mutex_);
  return output_;
}

std::string Process::AwaitOutput(const std::string& text) const {
  Eventually(absl::StrCat("'", text, "' from ", name_),
             [&] { return absl::StrContains(output(), text); });
  const std::string all = output();
  const size_t begin = all.find(text) + text.size();
  return all.substr(begin, all.find('\n', begin) - begin);
}

ExitStatus Process::Wait() {
  Eventually("the end of " + name_, [this] {
    const MutexLock lock(mutex_);
    return ended_;
  });
  return child_->Reap();
}

void Process::Collect() {
  const auto append = [this](absl::string_view line) {
    const MutexLock lock(mutex_);
    absl::StrAppend(&output_, line);
  };
  cli::LineReader out(child_->out_fd(), append);
  for (bool running = true; running;) {
    std::vector<pollfd> fds = {{child_->exit_fd(), POLLIN}, {out.fd(), POLLIN}};
    net::PollUntil(fds, absl::InfiniteFuture());
    running = fds[0].revents == 0;
    out.Read();
  }
  out.Finish();
  const MutexLock lock(mutex_);
  ended_ = true;
}

std::string Program(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

TempFolder::TempFolder() : path_(testing::TempDir() + "stayline-test-" + RandomHex(8)) {
  std::filesystem::create_directory(path_);
}

TempFolder::~TempFolder() { std::filesystem::remove_all(path_); }

std::string PrivateLoopback() {
  const int pid = getpid();  // At most 22 bits.
  return absl::StrCat("127.", 1 + (pid >> 16), ".", (pid >> 8) & 255, ".", pid & 255);
}

}  // namespace stayline::test
