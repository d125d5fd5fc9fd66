// The operations of one step, from StartStep to Commit.

#ifndef STAYLINE_MANAGER_OPEN_STEP_H_
#define STAYLINE_MANAGER_OPEN_STEP_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/status.h"

#include "base/mutex.h"
#include "base/subscription.h"
#include "group/promise.h"
#include "manager/compute_timer.h"
#include "manager/contributions.h"
#include "manager/gradient_check.h"
#include "protocol/reports.h"
#include "stayline/manager.h"
#include "stayline/process_group.h"
#include "stayline/step.h"

namespace stayline {

// Thread-safe.
class OpenStep {
 public:
  using Result = protocol::call::Commit;

  using Role = OperationRole;

  struct Options {
    absl::Duration timeout;  // For operations that have none.
    LossPolicy on_loss = LossPolicy::kRetry;
    bool refuses_in_place = false;  // Of contributions, under keep_steps.
    bool moved = false;  // The group is not that of the step's first quorum, for it is a kept one.
    GradientCheck::Options check;
  };

  // `group` is configured for the quorum that the step runs in. `timer` is started.
  OpenStep(const StepInfo& info, ProcessGroup& group, ComputeTimer& timer, const Options& options);

  void ReportSamples(int64_t samples);
  void ReportGradient(protocol::GradientState state) { gradient_check_.Report(state); }
  Work Submit(Operation operation, Role role);
  // For the training thread.
  Work Contribute(Operation operation, Role role);
  // Returns false if that comes too late.
  bool Veto(const absl::Status& error);

  std::stop_token vetoed() const { return vetoed_.get_token(); }

  absl::Status status() const;
  // Whether anything has happened that the other members will expect a vote on.
  bool touched() const;
  // Whether an operation is pending, or the vote has begun.
  bool waiting() const;
  bool has_pending_operation() const;

  // For a step that was to be retried. Returns false if it has issued something.
  bool SetLossPolicy(LossPolicy policy);

  // The contributions go in rounds, one for each quorum. SendContributions sends all that this
  // round lacks, and the program's computing counts as over from then. Gather waits for the round,
  // and returns its failure. Then the step either moves to the quorum for which the group has been
  // configured since, or stays and is no longer keepable.
  void SendContributions();
  absl::Status Gather();
  bool keepable() const;
  bool partly_averaged() const;
  void Move(absl::Duration timeout);
  void Stay(const absl::Status& failure);

  // A step that has moved is incomplete if it is to be made up, and sends nothing meanwhile.
  // Regroup is as in regrouping.h, and Resume then begins the next round.
  bool incomplete() const;
  absl::StatusOr<Survivors> Regroup(const std::vector<int64_t>& note, bool partly_averaged);
  void Resume(size_t finished);

  // Waits for the operations of other groups whose outputs the program may have used in the step.
  absl::Status AwaitOtherGroups();
  // Waits for all operations and their callbacks. Later ones are refused.
  Result Close();

 private:
  // Gives the reductions in `operation` this member's weight.
  void Weigh(Operation& operation, bool by_samples) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sends the contributions that can be sent; with `wait` all. Returns the last one's Work.
  Work Send(bool wait);
  // Submits, for a caller that has counted itself in `submitting_`.
  Work Launch(Operation operation, Role role, std::optional<size_t> contribution);
  // Close, up to the search of what lies on a GPU.
  Result AwaitOperations();
  // Peers may be waiting for an operation that was refused here, so do not wait for them first.
  void FailIfRefused(const std::vector<Work>& works) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Keeps the first error, and aborts the group so that no member waits for this one. Under the
  // lock, so that a late veto cannot abort the group of a later step.
  void Fail(const absl::Status& error, protocol::Choice choice)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ProcessGroup& group_;
  ComputeTimer& timer_;
  const bool contributes_;
  const bool read_only_;
  const bool sharded_;
  const bool refuses_in_place_;
  GradientCheck gradient_check_;
  std::stop_source vetoed_;

  mutable Mutex mutex_;
  CondVar submitted_;
  absl::Duration timeout_ ABSL_GUARDED_BY(mutex_);
  Result result_ ABSL_GUARDED_BY(mutex_);
  std::vector<Work> works_ ABSL_GUARDED_BY(mutex_);
  int submitting_ ABSL_GUARDED_BY(mutex_) = 0;  // Threads inside the group's Submit.
  bool samples_final_ ABSL_GUARDED_BY(mutex_) = false;
  bool touched_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  LossPolicy on_loss_ ABSL_GUARDED_BY(mutex_);
  Contributions contributions_ ABSL_GUARDED_BY(mutex_);
  // Until Stay, unless there is another operation first, whose result the program may have read.
  bool keepable_ ABSL_GUARDED_BY(mutex_);
  bool gathering_ ABSL_GUARDED_BY(mutex_) = false;
  // The program's ranks are not the group's, and it has not been told yet.
  bool moved_ ABSL_GUARDED_BY(mutex_);
  // Shards learn of a move at different points of their backward pass, and must launch in one order
  // with the collectives among themselves. So after one they send only once the program waits.
  bool holds_back_ ABSL_GUARDED_BY(mutex_) = false;
  bool incomplete_ ABSL_GUARDED_BY(mutex_);

  // Not under `mutex_`, which is held while groups are called.
  Mutex others_mutex_;
  std::deque<Work> of_other_groups_ ABSL_GUARDED_BY(others_mutex_);
  std::optional<Subscription<StreamWait>> stream_waits_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_OPEN_STEP_H_
