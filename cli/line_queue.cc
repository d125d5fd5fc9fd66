#include "cli/line_queue.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <utility>

#include "absl/strings/str_cat.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/mutex.h"

namespace stayline::cli {
namespace {

constexpr size_t kLineOverhead = 64;
constexpr size_t kLargestWrite = 4096;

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
        while (idle() && !closed) changed.Wait(mutex);
        if (closed) return;
        next = Take();
        busy = true;
      }
      sink(next.first, next.second);
    }
  }

  bool idle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return lines.empty() && !footer_due; }

  std::pair<int, std::string> Take() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    footer_due = !lines.empty() && !footer.empty();
    if (lines.empty()) return {kFooter, footer};
    if (dropped > 0 && where.has_value()) {
      return {STDERR_FILENO, absl::StrCat("stayline: ", std::exchange(dropped, 0),
                                          " lines were not taken in time", *where, "\n")};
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
  const std::optional<std::string> where;
  const Sink sink;

  Mutex mutex = {};
  CondVar changed = {};
  std::deque<std::pair<int, std::string>> lines ABSL_GUARDED_BY(mutex) = {};
  size_t bytes ABSL_GUARDED_BY(mutex) = 0;
  int64_t dropped ABSL_GUARDED_BY(mutex) = 0;  // Since the sink was last told.
  std::string footer ABSL_GUARDED_BY(mutex) = {};
  bool footer_due ABSL_GUARDED_BY(mutex) = false;
  bool complete ABSL_GUARDED_BY(mutex) = true;
  bool busy ABSL_GUARDED_BY(mutex) = false;
  bool closed ABSL_GUARDED_BY(mutex) = false;
  absl::Time moved_at ABSL_GUARDED_BY(mutex) = {};
};

LineQueue::LineQueue(size_t capacity, std::optional<std::string> where, Sink sink)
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

void LineQueue::SetFooter(std::string text) {
  State& state = *state_;
  const MutexLock lock(state.mutex);
  state.footer = std::move(text);
  state.footer_due = true;
  state.changed.NotifyAll();
}

bool LineQueue::Flush(absl::Duration patience) {
  State& state = *state_;
  const absl::Time begun = SteadyNow();
  const MutexLock lock(state.mutex);
  while (state.busy || !state.idle()) {
    if (!state.changed.Wait(state.mutex, std::max(begun, state.moved_at) + patience)) return false;
  }
  return state.complete;
}

void WriteAll(int fd, absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(fd, text.data(), text.size()));
    if (written < 0 && errno != EAGAIN) return;
    pollfd room = {fd, POLLOUT};
    written < 0 ? static_cast<void>(poll(&room, 1, -1)) : text.remove_prefix(written);
  }
}

LineQueue::Sink AppendTo(const std::filesystem::path& path, off_t longest) {
  return [path, longest, file = std::make_shared<Fd>()](int, absl::string_view text) {
    if (file->valid() && lseek(file->get(), 0, SEEK_CUR) > longest) {
      std::rename(path.c_str(), Older(path).c_str());
      *file = Fd();
    }
    if (!file->valid())
      *file = Fd(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600));
    WriteAll(file->get(), text);
  };
}

std::filesystem::path Older(const std::filesystem::path& path) { return path.native() + ".1"; }

}  // namespace stayline::cli
