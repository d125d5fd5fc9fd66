#include "events/event_log.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "absl/time/clock.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"

namespace stayline {
namespace {

constexpr int kRoutineBytes = EventLog::kLauncherPipeBytes / 2;

}  // namespace

absl::StatusOr<EventLog> EventLog::Open(const ReplicaName& replica, const std::string& path,
                                        const std::string& launcher_pipe) {
  EventLog log;
  log.replica_ = replica;
  if (!path.empty()) {
    log.file_ = Fd(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
    if (!log.file_.valid()) return ErrnoError("cannot open the event log " + path, errno);
  }
  if (!launcher_pipe.empty()) {
    // Being a reader too rules out SIGPIPE, and a launcher that falls behind must not stall a step.
    log.launcher_ = Fd(open(launcher_pipe.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    if (!log.launcher_.valid()) {
      LogWarning(ErrnoError("cannot report to the launcher", errno).message());
    }
  }
  return log;
}

void EventLog::Record(Event event) {
  if (!file_.valid() && !launcher_.valid()) return;
  event.time = absl::Now();
  event.replica = replica_;
  if (file_.valid()) Append(file_, event.ToLine());
  if (launcher_.valid()) Report(std::move(event));
}

void EventLog::Tell(const Event& event) {
  if (replica_.text.empty()) return;
  const bool routine = event.kind == Event::Kind::kHeal || event.kind == Event::Kind::kCheckpoint;
  LogLine(routine ? LogLevel::kInfo : LogLevel::kWarning,
          absl::StrCat(replica_.text, ": ", event.reason));
  Record(event);
}

void EventLog::Report(Event event) {
  const bool commit = event.kind == Event::Kind::kCommit;
  const absl::Time now = SteadyNow();
  if (!commit) ReportHeld();
  held_ = std::move(event);
  if (commit && now < hold_until_) return;
  hold_until_ = commit ? now + absl::Milliseconds(1) : absl::InfinitePast();
  ReportHeld();
}

void EventLog::ReportHeld() {
  const std::optional<Event> event = std::exchange(held_, std::nullopt);
  if (!event.has_value()) return;
  // The rest of the pipe is for what the summary must not lack.
  using enum Event::Kind;
  int unread = 0;
  ioctl(launcher_.get(), FIONREAD, &unread);
  if (unread < kRoutineBytes || event->kind == kRollback || event->kind == kStop ||
      event->kind == kSkip) {
    Append(launcher_, event->ToLine());
  }
}

void EventLog::Append(const Fd& fd, const std::string& line) {
  if (!fd.valid() || TEMP_FAILURE_RETRY(write(fd.get(), line.data(), line.size())) >= 0) return;
  if (!std::exchange(warned_, true)) {
    LogWarning(ErrnoError("cannot record an event", errno).message());
  }
}

}  // namespace stayline
