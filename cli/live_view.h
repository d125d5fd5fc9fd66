// How the job stands at this moment. On a terminal that is the footer: one replica's progress bars,
// and under them the live line. Pipes and the log get the bars now and then, and no live line.

#ifndef STAYLINE_CLI_LIVE_VIEW_H_
#define STAYLINE_CLI_LIVE_VIEW_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "cli/console.h"
#include "cli/slot.h"

namespace stayline::cli {

// The job's speed over its last half minute of steps, with the time that faults have cost.
class StepRate {
 public:
  void OnStep(int64_t step, absl::Time now);
  // Empty until two steps have been seen.
  std::optional<double> per_second() const;
  // Whether the next step should have come long ago, or none has come.
  bool IsOverdue(absl::Time now) const;

 private:
  std::deque<std::pair<absl::Time, int64_t>> seen_;
};

struct LiveFacts {
  int64_t step = 0;
  int64_t expected_steps = 0;  // 0 if the program has not said.
  std::optional<double> steps_per_second = {};
  int replicas_up = 0;
  int replicas = 0;
  int faults = 0;
  int64_t saved_step = 0;
  std::string state = {};  // Unless the job is simply training: "starting", "stopping".
};

// Leaves out what matters least, until it is shorter than `columns`.
std::string LiveLine(const LiveFacts& facts, int columns);

class LiveView {
 public:
  explicit LiveView(Console& console);

  // Takes the footer away.
  ~LiveView() { console_.SetFooter(""); }

  absl::Time wake_at() const { return refresh_at_; }
  // `facts` has what the slots do not tell: the state, the faults, and what to add to their counts.
  void Refresh(const Slots& slots, const std::string& leader, LiveFacts facts);
  // There is no footer while the run is suspended.
  void Suspend(bool suspended);

 private:
  void PrintNowAndThen(const std::vector<std::string>& bars, bool on_screen);

  Console& console_;
  StepRate rate_;
  bool suspended_ = false;
  absl::Time refresh_at_ = absl::InfinitePast();
  absl::Time print_bars_at_;
  std::vector<std::string> printed_bars_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_LIVE_VIEW_H_
