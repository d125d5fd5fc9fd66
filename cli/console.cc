#include "cli/console.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "base/fd.h"
#include "base/mutex.h"
#include "stayline/logging.h"

namespace stayline::cli {
namespace {

constexpr size_t kQueueBytes = size_t{16} << 20;
constexpr size_t kLineOverhead = 64;
constexpr size_t kLargestWrite = 4096;
constexpr off_t kLongestLog = off_t{64} << 20;

Mutex current_mutex;
Console* current ABSL_GUARDED_BY(current_mutex) = nullptr;

void PrintLogLine(LogLevel level, const std::string& line) {
  const std::string time = absl::FormatTime("%H:%M:%E3S", absl::Now(), absl::LocalTimeZone());
  const char* severity = level == LogLevel::kInfo ? "info" : "warning";
  const MutexLock lock(current_mutex);
  if (current == nullptr) return;
  current->Print(STDERR_FILENO, absl::StrCat(time, " stayline ", severity, ": ", line, "\n"));
}

// What nobody can read any more is dropped.
void WriteAll(int fd, absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(fd, text.data(), text.size()));
    if (written < 0 && errno != EAGAIN) return;
    pollfd room = {fd, POLLOUT};
    written < 0 ? static_cast<void>(poll(&room, 1, -1)) : text.remove_prefix(written);
  }
}

LineQueue::Sink LogWriter(const std::filesystem::path& path) {
  return [path, file = std::make_shared<Fd>()](int, absl::string_view text) {
    if (file->valid() && lseek(file->get(), 0, SEEK_CUR) > kLongestLog) {
      std::rename(path.c_str(), Console::Older(path).c_str());
      *file = Fd();
    }
    if (!file->valid())
      *file = Fd(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600));
    WriteAll(file->get(), text);
  };
}

}  // namespace

struct LineQueue::State {
  void Serve() {
    for (;;) {
      std::pair<int, std::string> next;
      {
        const MutexLock lock(mutex);
        busy = false;
        moved_at = SteadyNow();
        changed.NotifyAll();
        while (lines.empty() && !closed) changed.Wait(mutex);
        if (closed) return;
        next = Take();
        busy = true;
      }
      sink(next.first, next.second);
    }
  }

  std::pair<int, std::string> Take() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (dropped > 0) {
      return {STDERR_FILENO, absl::StrCat("stayline: ", std::exchange(dropped, 0),
                                          " lines were not taken in time", where, "\n")};
    }
    std::pair<int, std::string> next = {lines.front().first, ""};
    while (!lines.empty() && lines.front().first == next.first &&
           next.second.size() < kLargestWrite) {
      next.second += Pop();
    }
    return next;
  }

  std::string Pop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::string text = std::move(lines.front().second);
    lines.pop_front();
    bytes -= text.size() + kLineOverhead;
    return text;
  }

  const size_t capacity;
  const std::string where;
  const Sink sink;

  Mutex mutex = {};
  CondVar changed = {};
  std::deque<std::pair<int, std::string>> lines ABSL_GUARDED_BY(mutex) = {};
  size_t bytes ABSL_GUARDED_BY(mutex) = 0;
  int64_t dropped ABSL_GUARDED_BY(mutex) = 0;  // Since the sink was last told.
  bool complete ABSL_GUARDED_BY(mutex) = true;
  bool busy ABSL_GUARDED_BY(mutex) = false;
  bool closed ABSL_GUARDED_BY(mutex) = false;
  absl::Time moved_at ABSL_GUARDED_BY(mutex) = {};
};

LineQueue::LineQueue(size_t capacity, std::string where, Sink sink)
    : state_(new State{capacity, std::move(where), std::move(sink)}),
      thread_([state = state_] { state->Serve(); }) {}

LineQueue::~LineQueue() {
  bool blocked = false;
  {
    const MutexLock lock(state_->mutex);
    state_->closed = true;
    blocked = state_->busy;
    state_->changed.NotifyAll();
  }
  blocked ? thread_.detach() : thread_.join();
}

void LineQueue::Push(int fd, std::string text) {
  State& state = *state_;
  const MutexLock lock(state.mutex);
  state.bytes += text.size() + kLineOverhead;
  state.lines.emplace_back(fd, std::move(text));
  for (; state.bytes > state.capacity && state.lines.size() > 1; ++state.dropped) {
    state.Pop();
    state.complete = false;
  }
  state.changed.NotifyAll();
}

bool LineQueue::Flush(absl::Duration patience) {
  State& state = *state_;
  const absl::Time begun = SteadyNow();
  const MutexLock lock(state.mutex);
  while (state.busy || !state.lines.empty()) {
    if (!state.changed.Wait(state.mutex, std::max(begun, state.moved_at) + patience)) return false;
  }
  return state.complete;
}

Console::Console(const std::filesystem::path& log)
    : streams_(kQueueBytes, ", and are only in " + log.native(), WriteAll),
      log_(kQueueBytes, " by the disk", LogWriter(log)) {
  const MutexLock lock(current_mutex);
  current = this;
  SetLogSink(PrintLogLine);
}

Console::~Console() {
  SetLogSink(nullptr);
  const MutexLock lock(current_mutex);
  current = nullptr;
}

void Console::Print(int fd, const std::string& text) {
  streams_.Push(fd, text);
  log_.Push(STDERR_FILENO, text);
}

bool Console::Flush(absl::Duration patience) {
  const bool complete = streams_.Flush(patience);
  log_.Flush(patience);
  return complete;
}

std::filesystem::path Console::Older(const std::filesystem::path& log) {
  return log.native() + ".1";
}

}  // namespace stayline::cli
