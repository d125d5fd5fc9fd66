// Works out from a History what each fault cost, and where the run's time went.
//
// The quorums that committed steps divide the run. From such a quorum's first commit to its last,
// the job was training. Between two of them lies a *gap*, which holds one step's work and a pause.
// Each fault belongs to the gap that follows the quorum which it struck, and the pause is its cost.

#ifndef STAYLINE_CLI_REPORT_ANALYSIS_H_
#define STAYLINE_CLI_REPORT_ANALYSIS_H_

#include <cstdint>
#include <vector>

#include "cli/report/history.h"

namespace stayline::cli::report {

// These add up to the wall time.
struct TimeSpent {
  Seconds training = 0;    // On steps that were kept.
  Seconds lost = 0;        // On steps that a rollback undid.
  Seconds recovering = 0;  // In pauses after faults, and while their replicas healed.
  Seconds resizing = 0;    // In pauses for other replicas that joined or left.
  Seconds starting = 0;    // Before a run's first step.
  Seconds ending = 0;      // After a run's last step.
  Seconds stopped = 0;     // Between two runs.
};

// Faults that struck together, and their cost to the job.
struct Incident {
  std::vector<Fault> faults;  // At least one, by time.
  Interval pause;             // Empty if the job did not pause.
  Seconds healing = 0;        // Its later pause, when the replicas came back.
  Seconds lost = 0;           // The time that the lost steps had taken.
  int64_t retried_steps = 0;
  int64_t lost_steps = 0;

  Seconds cost() const { return pause.end - pause.begin + healing + lost; }
};

struct Analysis {
  Interval wall;
  TimeSpent spent;
  int64_t steps = 0;  // Committed in these logs, and kept.
  Seconds step_time = 0;
  std::vector<Incident> incidents;  // By time.
  std::vector<Interval> stops;
  std::vector<Progress> progress;  // By time.
  bool overlaps = false;           // Two quorums were committing at once.
};

// `history` must have an event.
Analysis Analyse(const History& history);

}  // namespace stayline::cli::report

#endif  // STAYLINE_CLI_REPORT_ANALYSIS_H_
