// --kill_every: kills a random replica now and then, but never the last that holds the state.

#ifndef STAYLINE_CLI_FAULT_INJECTOR_H_
#define STAYLINE_CLI_FAULT_INJECTOR_H_

#include <optional>

#include "absl/time/time.h"
#include "cli/run_record.h"
#include "cli/slot.h"

namespace stayline::cli {

class FaultInjector {
 public:
  FaultInjector(absl::Duration period, std::optional<int> max_kills);

  // Infinite for a kill that is overdue: that waits for an event which makes it safe.
  absl::Time wake_at() const;
  void KillIfDue(Slots& slots, RunRecord& record);

 private:
  const absl::Duration period_;
  const std::optional<int> max_kills_;
  absl::Time kill_at_;
  int kills_ = 0;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_FAULT_INJECTOR_H_
