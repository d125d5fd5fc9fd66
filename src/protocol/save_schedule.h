// When the leader saves while the job trains. A replica that ends or stops waiting saves apart from
// this: see ending.h.

#ifndef STAYLINE_PROTOCOL_SAVE_SCHEDULE_H_
#define STAYLINE_PROTOCOL_SAVE_SCHEDULE_H_

#include <cstdint>
#include <optional>

#include "absl/time/time.h"

#include "protocol/messages.h"
#include "stayline/step.h"

namespace stayline::protocol {

// It is told of each training step, with the time on the wall clock.
class SaveSchedule {
 public:
  struct TrainingStep {
    Step number;
    bool is_leader = false;
    bool somebody_saves = false;  // As in SnapshotPlan.
  };

  // A new quorum, with the replica's settings as they are in it. `sole_survivor` says that this is
  // the only holder, since others have been lost: what has ended them may end it too.
  void OnQuorum(const CheckpointPolicy& policy, std::optional<Step> save_step, bool sole_survivor,
                absl::Time now);
  void OnStep(const TrainingStep& step, absl::Time now);

  // Saves in the background. One is either of a step that the user has named, or is `due` until it
  // has begun, at whichever step.
  bool IsNamed(Step step) const { return policy_.steps > 0 && step % policy_.steps == 0; }
  bool due() const { return due_; }
  void set_due(bool due) { due_ = due; }
  void OnWritten(absl::Duration cost, absl::Time now);

  // A state that is at risk is saved before the step begins. It stays so until that has been tried,
  // which may have to wait for an audit.
  bool at_risk() const { return at_risk_; }
  void OnSecured(absl::Duration pause, absl::Time now);
  // Whether what `step` leads to is going to be at risk, so that the members must audit it first.
  bool AtRiskAfter(Step step) const { return at_risk_ || save_step_ == step + 1; }
  // There is nothing to save, or nowhere.
  void Cancel() { due_ = at_risk_ = false; }
  // Whether a sole survivor has time to save.
  bool AllowsSurvivor(absl::Time now) const { return now >= survivor_may_save_at_; }

 private:
  // Counts from the Unix epoch, so that all leaders keep one rhythm.
  int64_t PeriodAt(absl::Time time) const;

  CheckpointPolicy policy_;
  std::optional<Step> save_step_;
  bool sole_survivor_ = false;

  std::optional<int64_t> period_;
  bool due_ = false;
  bool at_risk_ = false;
  bool left_to_leader_ = false;  // Another replica was to save, and may not have.
  absl::Time first_step_at_ = absl::InfiniteFuture();
  absl::Time may_save_unasked_at_ = absl::InfinitePast();
  absl::Time survivor_may_save_at_ = absl::InfinitePast();
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_SAVE_SCHEDULE_H_
