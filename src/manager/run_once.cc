#include <utility>

#include "base/status.h"
#include "stayline/manager.h"

namespace stayline {

absl::Status RunOnce(Manager& manager, const std::string& label,
                     const std::function<absl::Status()>& action) {
  for (;;) {
    ASSIGN_OR_RETURN(const StepInfo step, manager.StartReadOnlyStep(label));
    absl::Status done = step.is_leader ? action() : absl::OkStatus();
    // To end here would lose the state, which is not whole before the next training step.
    if (!done.ok() && step.members.size() == 1) manager.StopJob(std::exchange(done, {}));
    if (!done.ok()) manager.ReportError(done);
    ASSIGN_OR_RETURN(const StepOutcome outcome, manager.Commit());
    if (outcome.committed || !done.ok()) return done;
  }
}

}  // namespace stayline
