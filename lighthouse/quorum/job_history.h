// What has happened to a job, for those who watch it. No decision depends on it.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_JOB_HISTORY_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_JOB_HISTORY_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "protocol/messages.h"

namespace stayline::lighthouse {

enum class Phase : uint8_t { kWaiting, kStandby, kHealing, kTraining, kFailed, kLeft };

// All in it is oldest first.
struct Timeline {
  struct Change {
    absl::Time at;
    Phase phase = Phase::kWaiting;
    std::string reason;
  };
  struct Line {
    absl::Time at;
    std::string text;
  };

  std::map<std::string, std::vector<Change>> replicas;
  std::vector<Line> log;
};

class JobHistory {
 public:
  static constexpr size_t kMaxChanges = 128;  // Of each replica.
  static constexpr size_t kMaxLines = 50;
  // Replicas that are gone are remembered for this long, and at most this many of them.
  static constexpr absl::Duration kMemory = absl::Hours(1);
  static constexpr size_t kMaxGone = 1024;

  void Enter(const std::string& replica, Phase phase, absl::Time now, std::string reason = "");
  void Note(std::string line, absl::Time now);

  // Members' time is useful once a step has come of it, and lost if a new quorum comes first. One
  // that keeps the step saves at most what they have `computed` in it; the rest they have waited.
  void OnSteps(int64_t count);
  void OnQuorum(absl::Duration computed = {});
  // Since the last tick, so many members were at work, and so many could not be.
  void OnTick(absl::Time now, int training, int held_up);

  protocol::Figures figures() const;
  // Each replica's first change may be earlier than `start`, and says how it stood then.
  Timeline Since(absl::Time start) const;

 private:
  struct Mark {
    absl::Time at;
    double steps = 0;
  };
  struct Departure {
    absl::Time at;
    std::string replica;
  };

  Timeline timeline_;
  std::deque<Departure> departures_;
  protocol::Figures figures_;
  absl::Duration unsettled_;
  double steps_ = 0;
  std::deque<Mark> marks_;
  absl::Time ticked_at_ = absl::InfiniteFuture();
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_JOB_HISTORY_H_
