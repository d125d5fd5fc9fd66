// When to start a replica again that has died by itself, and when there is no point.

#ifndef STAYLINE_CLI_RESTART_POLICY_H_
#define STAYLINE_CLI_RESTART_POLICY_H_

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace stayline::cli {

struct Death {
  // Equal for deaths that are alike. Empty for a kill, which says nothing of the program.
  std::string cause;
  bool is_bug = false;  // The program has raised an exception that waiting will not cure.
  // It was in a step whose samples may be to blame, which the lighthouse needs a few tries to find.
  bool among_samples = false;
  int64_t commits = 0;   // Of this incarnation.
  int64_t step = 0;      // That it had got to.
  int64_t job_step = 0;  // That any replica has got to.
};

// For one replica. An incarnation bears fruit if it takes the job further than it was at the death
// before, and does not just end in the same way again after a few steps.
class RestartPolicy {
 public:
  struct Decision {
    absl::Duration delay;
    // So many incarnations in a row have borne no fruit that a restart is only worth it if the job
    // goes on well without this replica.
    bool hopeless = false;
  };

  Decision OnDeath(const Death& death);

  int fruitless_starts() const { return fruitless_; }
  // How far the job was when the first of those ended.
  int64_t failing_since() const { return failing_since_; }

 private:
  std::string cause_;
  int64_t furthest_ = 0;
  int fruitless_ = 0;
  int64_t failing_since_ = 0;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RESTART_POLICY_H_
