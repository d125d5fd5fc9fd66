// A line of the event log.

#ifndef STAYLINE_EVENTS_EVENT_H_
#define STAYLINE_EVENTS_EVENT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"

#include "stayline/ids.h"

namespace stayline {

struct Event {
  enum class Kind : uint8_t {
    kQuorum,
    kCommit,
    kAbort,
    kHeal,
    kRollback,
    kCheckpoint,
    kNonFinite,
    kDamage,
    kStop,
    kSkip,
    kUnused,
    // Only a launcher records the rest.
    kRun,
    kStart,
    kDeath,
    kExit,
    kEnd,
    // Log lines on their way to a launcher. They are in no event log.
    kInfo,
    kWarning,
  };

  Kind kind = Kind::kQuorum;
  absl::Time time;
  ReplicaName replica;
  Step step;
  QuorumId quorum;
  int participants = 0;
  std::string reason;
  std::string file = {};   // The checkpoint that was written or loaded.
  std::string peers = {};  // Of a heal: those that it came from, in words.

  bool is_log_line() const { return kind >= Kind::kInfo; }

  // One JSON object and a newline, short enough for a pipe to keep it in one piece.
  std::string ToLine() const;
  static std::optional<Event> FromLine(absl::string_view line);
};

}  // namespace stayline

#endif  // STAYLINE_EVENTS_EVENT_H_
