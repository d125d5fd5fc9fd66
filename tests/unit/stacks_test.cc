#include "base/stacks.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "gmock/gmock.h"

namespace stayline {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::ExitedWithCode;

std::atomic<bool> hanging = false;

[[gnu::noinline]] void HangInSleep() {
  for (hanging = true;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

[[gnu::noinline]] void HangInFutex() {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  hanging = true;
  std::condition_variable().wait(lock, [] { return false; });
}

[[gnu::noinline]] void HangInLoop() {
  for (;;) hanging = true;
}

void HangWithSignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  HangInSleep();
}

// The function is in the thread's stack from the moment that this returns.
void StartHanging(const char* name, void (*hang)()) {
  std::thread([name, hang] {
    pthread_setname_np(pthread_self(), name);
    hang();
  }).detach();
  while (!hanging.exchange(false)) std::this_thread::yield();
}

auto HasStack(const std::string& thread, const std::string& function) {
  return ContainsRegex("thread [0-9]+ \"" + thread + "\" [^\n]*\n(  #[^\n]*\n)*  #[^\n]*" +
                       function + "[^\n]*unit_tests\\+0x");
}

TEST(Stacks, ShowWhereEachThreadHangs) {
  const auto program = [] {
    StartHanging("sleeper", HangInSleep);
    StartHanging("waiter", HangInFutex);
    StartHanging("deaf", HangWithSignalsBlocked);
    StartHanging("spinner", HangInLoop);  // Last, as it goes on setting the flag.
    LogAllStacks();
    _exit(0);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0),
              AllOf(HasStack("sleeper", "HangInSleep"), HasStack("waiter", "HangInFutex"),
                    HasStack("spinner", "HangInLoop"), HasStack("unit_tests", "LogAllStacks"),
                    ContainsRegex("\"deaf\": unknown, as it does not answer a signal")));
}

TEST(Stacks, LeaveTheProgramsSignalsAlone) {
  const auto program = [] {
    constexpr auto kHandler = +[](int) { _exit(1); };
    signal(SIGRTMAX, kHandler);
    LogAllStacks();
    _exit(signal(SIGRTMAX, SIG_DFL) == kHandler ? 0 : 2);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0), HasStack("unit_tests", "LogAllStacks"));
}

TEST(Stacks, DoNotWaitForOutputThatNobodyReads) {
  const auto program = [] {
    std::array<int, 2> ends = {};
    if (pipe2(ends.data(), O_NONBLOCK) != 0) _exit(1);
    while (write(ends[1], "x", 1) == 1) {
    }
    fcntl(ends[1], F_SETFL, 0);
    dup2(ends[1], STDERR_FILENO);
    LogAllStacks();
    _exit(0);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0), "");
}

}  // namespace
}  // namespace stayline
