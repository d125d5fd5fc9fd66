// Where a Manager's events go. docs/reference/event-log.md has the format.

#ifndef STAYLINE_EVENTS_EVENT_LOG_H_
#define STAYLINE_EVENTS_EVENT_LOG_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "base/fd.h"
#include "events/event.h"

namespace stayline {

// Appends a replica's events to a file, which replicas on one host may share, and tells them to the
// launcher if there is one. For one thread.
class EventLog {
 public:
  // What the launcher's pipe is to hold.
  static constexpr int kLauncherPipeBytes = 1 << 20;

  // Invalid if that fails. Writing to it neither blocks nor brings SIGPIPE.
  static Fd OpenLauncherPipe(const std::string& path);
  // The rest of the pipe is for what the user must not miss.
  static bool HasRoomForRoutine(const Fd& launcher_pipe);

  // One that records and logs nothing.
  EventLog() = default;
  EventLog(EventLog&&) = default;
  EventLog& operator=(EventLog&&) = default;
  ~EventLog() { ReportHeld(); }

  // Either path may be empty.
  static absl::StatusOr<EventLog> Open(const ReplicaName& replica, const std::string& path,
                                       const std::string& launcher_pipe);

  // Fills in the time and the replica. A failure to write is logged once, and harms nothing else.
  void Record(Event event);
  // The same, and logs the reason.
  void Tell(const Event& event);

 private:
  // The launcher hears of a commit at most once a millisecond, so that it does not slow down short
  // steps. The latest of the rest goes before any other event.
  void Report(Event event);
  void ReportHeld();
  void Append(const Fd& fd, const std::string& line);

  ReplicaName replica_;
  Fd file_;
  Fd launcher_;
  std::optional<Event> held_;
  absl::Time hold_until_ = absl::InfinitePast();
  bool warned_ = false;
};

}  // namespace stayline

#endif  // STAYLINE_EVENTS_EVENT_LOG_H_
