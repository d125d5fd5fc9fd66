// What has happened in a run, and the exit status that follows from it. docs/concepts/endings.md
// has the same as a table.

#ifndef STAYLINE_CLI_OUTCOME_H_
#define STAYLINE_CLI_OUTCOME_H_

#include <cstdint>
#include <string>

namespace stayline::cli {

struct Outcome {
  struct Verdict {
    int exit_code = 0;
    std::string cause;  // Unless that is 0.
  };

  Verdict Judge() const;

  bool had_manager = false;
  bool finished = false;
  bool job_stopped = false;  // By its members.
  bool drained = false;      // Some replica was.
  int signal = 0;            // The first that asked the launcher to stop.

  // Each is empty, or tells of the first of its kind.
  std::string failure = {};  // The members have stopped the job, or the launcher has given up.
  std::string failure_after_finish = {};
  std::string drain_failure = {};
  std::string early_exit = {};

  int64_t steps = 0;       // The furthest that a replica of this machine has come.
  int64_t saved_step = 0;  // Of the newest checkpoint that one has written or loaded.
  std::string saved_in = {};
  std::string figures = {};  // Lines for the summary.
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_OUTCOME_H_
