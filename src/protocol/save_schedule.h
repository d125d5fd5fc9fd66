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
  };

  // A new quorum, with the replica's settings as they are in it. `sole_survivor` says that this is
  // the only holder, since others have been lost: what has ended them may end it too.
  void OnQuorum(const CheckpointPolicy& policy, std::optional<Step> save_step, bool sole_survivor,
                absl::Time now);

  // If this returns a step, and no folder has a checkpoint of that or a later one, call Request.
  std::optional<Step> OnStep(const TrainingStep& step, absl::Time now);
  void Request() { due_ = true; }
  // A save is due. It stays so until it has been tried, which may have to wait for an audit.
  bool due() const { return due_; }
  void Cancel() { due_ = false; }
  void OnSaved(absl::Time start, absl::Time end);

  // Whether this replica means to save what `step` leads to, which the members must audit first.
  bool SavesAfter(const TrainingStep& step) const;
  // Whether a sole survivor has time to save.
  bool AllowsSurvivor(absl::Time now) const;

 private:
  // Counts from the Unix epoch, so that all leaders keep one rhythm.
  int64_t PeriodAt(absl::Time time) const;
  bool IsNamed(int64_t step) const;
  // Whether saving now would leave saves with less than one part in `parts` of the time.
  bool Affordable(int parts, absl::Time now) const;

  CheckpointPolicy policy_;
  std::optional<Step> save_step_;
  bool sole_survivor_ = false;

  std::optional<int64_t> period_;
  bool due_ = false;
  std::optional<Step> last_led_;
  std::optional<Step> left_to_leader_;  // A recent step that another replica was to save.
  absl::Time first_step_at_ = absl::InfiniteFuture();
  absl::Time last_end_ = absl::InfinitePast();
  absl::Duration last_cost_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_SAVE_SCHEDULE_H_
