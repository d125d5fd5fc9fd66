#include "events/log_relay.h"

#include <fcntl.h>
#include <unistd.h>

#include <tuple>

#include "absl/time/clock.h"

#include "base/log.h"
#include "events/event_log.h"

namespace stayline {

void RelayLogToLauncher(const std::string& speaker, const std::string& launcher_pipe) {
  // Never destroyed, so that threads may log during exit.
  static const auto* const name = new ReplicaName{speaker};
  static const Fd* const pipe = new Fd(EventLog::OpenLauncherPipe(launcher_pipe));
  if (!pipe->valid()) return;
  SetLogRelay([](LogLevel level, const std::string& line) {
    const bool routine = level == LogLevel::kInfo;
    if (routine && !EventLog::HasRoomForRoutine(*pipe)) return;
    const Event event = {.kind = routine ? Event::Kind::kInfo : Event::Kind::kWarning,
                         .time = absl::Now(),
                         .replica = *name,
                         .reason = line};
    const std::string text = event.ToLine();
    std::ignore = write(pipe->get(), text.data(), text.size());
  });
}

}  // namespace stayline
