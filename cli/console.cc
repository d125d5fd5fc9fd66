#include "cli/console.h"

#include <unistd.h>

#include <array>
#include <utility>

#include "absl/time/clock.h"
#include "cli/terminal.h"

#include "base/text.h"
#include "stayline/logging.h"

namespace stayline::cli {
namespace {

constexpr off_t kLongestLog = off_t{64} << 20;

Mutex current_mutex;
Console* current ABSL_GUARDED_BY(current_mutex) = nullptr;

}  // namespace

Console::Console(const std::filesystem::path& log, Importance least_shown)
    : least_shown_(least_shown),
      has_footer_(CanKeepFooter()),
      streams_(LineQueue::kUsualCapacity, ", and are only in the run's " + log.filename().native(),
               ScreenWriter()),
      log_(LineQueue::kUsualCapacity, " by the disk", AppendTo(log, kLongestLog)) {
  const MutexLock lock(current_mutex);
  current = this;
  SetLogSink([](LogLevel level, const std::string& line) {
    SayLine(level == LogLevel::kInfo ? Importance::kDetail : Importance::kWarning, line);
  });
}

Console::~Console() {
  SetLogSink(nullptr);
  const MutexLock lock(current_mutex);
  current = nullptr;
}

void Console::Print(int fd, const std::string& lines) {
  Log(lines);
  const MutexLock lock(mutex_);
  if (open_line_on_ >= 0) streams_.Push(std::exchange(open_line_on_, -1), "\n");
  streams_.Push(fd, lines);
}

void Console::Log(const std::string& lines) { log_.Push(STDERR_FILENO, lines); }

void Console::PassThrough(int fd, const std::string& bytes) {
  const MutexLock lock(mutex_);
  open_line_on_ = bytes.ends_with('\n') ? -1 : fd;
  streams_.Push(fd, bytes);
}

void Console::SetFooter(const std::string& rows) {
  const MutexLock lock(mutex_);
  if (has_footer_ && std::exchange(footer_, rows) != rows) streams_.SetFooter(rows);
}

void Console::Flush(absl::Duration patience) {
  streams_.Flush(patience);
  log_.Flush(patience);
}

void SayLine(Importance importance, const std::string& sentence) {
  constexpr std::array kLabels = {" stayline info: ", " stayline: ", " stayline warning: "};
  const MutexLock lock(current_mutex);
  if (current == nullptr) return;
  const bool exact = importance == Importance::kDetail || current->shows(Importance::kDetail);
  const std::string line = absl::StrCat(
      absl::FormatTime(exact ? "%H:%M:%E3S" : "%H:%M:%S", absl::Now(), absl::LocalTimeZone()),
      kLabels.at(static_cast<size_t>(importance)), Printable(sentence), "\n");
  current->shows(importance) ? current->Print(STDERR_FILENO, line) : current->Log(line);
}

}  // namespace stayline::cli
