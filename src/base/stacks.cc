// Each thread unwinds its own stack in a signal handler, and one more thread looks up the names.
// A hung thread may hold the dynamic linker's lock, so nothing here calls `backtrace` or `dladdr`,
// which take it.

#include "base/stacks.h"

#include <pthread.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <future>
#include <iterator>
#include <list>
#include <map>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/debugging/symbolize.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

#include "base/clock.h"
#include "base/sleep.h"
#include "base/text.h"

namespace stayline {
namespace {

// All three count from the call.
constexpr absl::Duration kTimeForAnswers = absl::Seconds(1);
constexpr absl::Duration kTimeForSymbols = absl::Milliseconds(1700);
constexpr absl::Duration kTimeForAll = absl::Seconds(2);

struct ThreadStack {
  pid_t id = 0;
  std::atomic<bool> begun = false;
  std::atomic<bool> complete = false;  // The members below may be read.
  pthread_t handle = {};               // By which Python names the thread.
  bool past_handler = false;
  size_t depth = 0;
  std::array<uintptr_t, 128> frames = {};
};

std::atomic<void (*)()> interpreter_hook = nullptr;
// Never freed, as a thread may answer at any later time.
std::atomic<std::list<ThreadStack>*> requested_stacks = nullptr;

_Unwind_Reason_Code RecordFrame(_Unwind_Context* context, void* argument) {
  ThreadStack& stack = *static_cast<ThreadStack*>(argument);
  int interrupted = 0;
  const uintptr_t address = _Unwind_GetIPInfo(context, &interrupted);
  if (interrupted != 0 && !std::exchange(stack.past_handler, true)) stack.depth = 0;
  if (address == 0 || stack.depth == stack.frames.size()) return _URC_END_OF_STACK;
  // A return address may already lie in the next function.
  stack.frames[stack.depth++] = interrupted != 0 ? address : address - 1;
  return _URC_NO_REASON;
}

void RecordOwnStack(int /*signal*/) {
  const int saved_errno = errno;
  for (ThreadStack& stack : *requested_stacks) {
    if (stack.id != gettid() || stack.begun.exchange(true)) continue;
    stack.handle = pthread_self();
    _Unwind_Backtrace(RecordFrame, &stack);
    stack.complete = true;
  }
  errno = saved_errno;
}

// The handler stays, or a thread that unblocks the signal later would end the process.
std::optional<int> InstallStackHandler() {
  const std::optional<int> signal = FindUnusedSignal();
  struct sigaction action = {};
  action.sa_handler = RecordOwnStack;
  action.sa_flags = SA_RESTART;
  if (signal.has_value()) sigaction(*signal, &action, nullptr);
  return signal;
}

// Asks all threads but the caller, in the order of their ids.
const std::list<ThreadStack>& RequestStacks() {
  auto* const stacks = new std::list<ThreadStack>();
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    pid_t id = 0;
    if (absl::SimpleAtoi(task->path().filename().string(), &id) && id != gettid()) {
      stacks->emplace_back().id = id;
    }
  }
  stacks->sort([](const ThreadStack& a, const ThreadStack& b) { return a.id < b.id; });
  requested_stacks = stacks;
  static const std::optional<int> signal = InstallStackHandler();
  for (const ThreadStack& stack : *stacks) {
    if (signal.has_value()) tgkill(getpid(), stack.id, *signal);
  }
  return *stacks;
}

// Names each address once. That may mean reading through the symbols of a large library, so after
// `deadline` it gives only the file and the offset.
class FrameNames {
 public:
  explicit FrameNames(absl::Time deadline) : deadline_(deadline) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      const size_t slash = line.find('/');
      uintptr_t begin = 0;
      if (!absl::SimpleHexAtoi(line.substr(0, line.find('-')), &begin)) continue;
      const std::string path = slash == std::string::npos ? "" : line.substr(slash);
      if (files_.empty() || files_.rbegin()->second != path) files_[begin] = path;
    }
  }

  const std::string& Of(uintptr_t address) {
    const auto [entry, is_new] = names_.try_emplace(address);
    if (is_new) entry->second = absl::StrCat(Function(address), " (", Place(address), ")");
    return entry->second;
  }

 private:
  std::string Function(uintptr_t address) const {
    std::array<char, 1024> name = {};
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* const code = reinterpret_cast<const void*>(address);
    const bool found = SteadyNow() < deadline_ && absl::Symbolize(code, name.data(), name.size());
    return found ? name.data() : "?";
  }

  std::string Place(uintptr_t address) const {
    const auto file = std::make_reverse_iterator(files_.upper_bound(address));
    if (file == files_.rend() || file->second.empty()) return absl::StrFormat("%#x", address);
    const std::string& path = file->second;
    return absl::StrFormat("%s+%#x", path.substr(path.rfind('/') + 1), address - file->first);
  }

  const absl::Time deadline_;
  std::map<uintptr_t, std::string> files_;  // By where they begin. Empty for other memory.
  std::map<uintptr_t, std::string> names_;
};

// Not through stdio, whose lock a hung thread may hold.
void WriteToStderr(absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR) return;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

// Empty if the thread has ended.
std::string StatusField(pid_t thread, absl::string_view field) {
  std::ifstream status(absl::StrCat("/proc/self/task/", thread, "/status"));
  for (std::string line; std::getline(status, line);) {
    absl::string_view rest = line;
    if (absl::ConsumePrefix(&rest, field) && absl::ConsumePrefix(&rest, ":\t")) {
      return Printable(rest);
    }
  }
  return "";
}

std::string ThreadHeading(pid_t thread) {
  return absl::StrCat("Native stack of thread ", thread, " \"", StatusField(thread, "Name"), "\"");
}

void WriteStack(const ThreadStack& stack, FrameNames& names) {
  std::string text = absl::StrFormat("%s (0x%016x):\n", ThreadHeading(stack.id), stack.handle);
  for (size_t i = 0; i < stack.depth; ++i) {
    absl::StrAppendFormat(&text, "  #%-2d %s\n", i, names.Of(stack.frames[i]));
  }
  WriteToStderr(text);
}

void WriteAllStacks(absl::Time start) {
  // First, since the signal may wake a thread from the very sleep in which it hangs.
  if (const auto hook = interpreter_hook.load()) hook();
  std::vector<const ThreadStack*> unwritten;
  for (const ThreadStack& stack : RequestStacks()) unwritten.push_back(&stack);
  FrameNames names(start + kTimeForSymbols);
  for (bool last_round = false; !unwritten.empty() && !last_round;) {
    SleepFor(absl::Milliseconds(10), {});
    last_round = SteadyNow() >= start + kTimeForAnswers;
    std::erase_if(unwritten, [&](const ThreadStack* stack) {
      if (!stack->complete) return StatusField(stack->id, "State").empty();
      WriteStack(*stack, names);
      return true;
    });
  }
  for (const ThreadStack* stack : unwritten) {
    WriteToStderr(absl::StrCat(ThreadHeading(stack->id),
                               ": unknown, as it does not answer a signal; its state is ",
                               StatusField(stack->id, "State"), "\n"));
  }
}

}  // namespace

void LogAllStacks() {
  const absl::Time start = SteadyNow();
  std::packaged_task<void(absl::Time)> task(WriteAllStacks);
  const std::future<void> written = task.get_future();
  std::thread writer;
  try {
    writer = std::thread(std::move(task), start);
  } catch (const std::system_error&) {
    return;  // Without a thread of its own, the time could not be bounded.
  }
  const bool ended =
      written.wait_for(absl::ToChronoNanoseconds(kTimeForAll)) == std::future_status::ready;
  ended ? writer.join() : writer.detach();
}

void SetInterpreterStacksHook(void (*hook)()) { interpreter_hook = hook; }

std::optional<int> FindUnusedSignal() {
  for (int signal = SIGRTMAX; signal >= SIGRTMIN; --signal) {
    struct sigaction action = {};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) return signal;
  }
  return std::nullopt;
}

}  // namespace stayline
