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

// Being a reader too rules out SIGPIPE, and a launcher that falls behind must not stall a step.
Fd EventLog::OpenLauncherPipe(const std::string& path) {
  return Fd(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
}

bool EventLog::HasRoomForRoutine(const Fd& launcher_pipe) {
  int unread = 0;
  ioctl(launcher_pipe.get(), FIONREAD, &unread);
  return unread < kLauncherPipeBytes / 2;
}

absl::StatusOr<EventLog> EventLog::Open(const ReplicaName& replica, const std::string& path,
                                        const std::string& launcher_pipe) {
  EventLog log;
  log.replica_ = replica;
  if (!path.empty()) {
    log.file_ = Fd(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
    if (!log.file_.valid()) {
      return WithSuffix(ErrnoError("cannot open the event log " + path, errno),
                        "; name a file that can be written to");
    }
  }
  if (!launcher_pipe.empty()) {
    log.launcher_ = OpenLauncherPipe(launcher_pipe);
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
  // Python shows only warnings. With no launcher to say that a job has resumed, it has to be one.
  const bool resumes_unseen = !event.file.empty() && !launcher_.valid();
  const bool routine = event.kind == Event::Kind::kCheckpoint ||
                       (event.kind == Event::Kind::kHeal && !resumes_unseen);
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
  using enum Event::Kind;
  if (HasRoomForRoutine(launcher_) || event->kind == kRollback || event->kind == kStop ||
      event->kind == kSkip || event->kind == kUnused) {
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
