// The operations of one step, from StartStep to Commit.

#ifndef STAYLINE_MANAGER_OPEN_STEP_H_
#define STAYLINE_MANAGER_OPEN_STEP_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"

#include "base/mutex.h"
#include "protocol/vote.h"
#include "stayline/process_group.h"
#include "stayline/step.h"

namespace stayline {

// Thread-safe.
class OpenStep {
 public:
  struct Result {
    absl::Status error;
    protocol::Choice choice = protocol::Choice::kYes;
    int64_t samples = 0;
  };

  // `group` is configured for the step's quorum. `timeout` is for operations that have none.
  OpenStep(const StepInfo& info, ProcessGroup& group, absl::Duration timeout);

  void ReportSamples(int64_t samples);
  Work Submit(Operation operation, bool weigh_by_samples);
  // Returns false if that comes too late.
  bool Veto(const absl::Status& error);

  absl::Status status() const;
  // Whether anything has happened that the other members will expect a vote on.
  bool touched() const;
  // Whether an operation is pending, or the vote has begun.
  bool waiting() const;

  // Waits for all operations and their callbacks. Later ones are refused.
  Result Close();

 private:
  // Gives the reductions in `operation` this member's weight.
  void Weigh(Operation& operation, bool by_samples) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Keeps the first error, and aborts the group so that no member waits for this one. Under the
  // lock, so that a late veto cannot abort the group of a later step.
  void Fail(const absl::Status& error, protocol::Choice choice)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ProcessGroup& group_;
  const bool contributes_;
  const absl::Duration timeout_;

  mutable Mutex mutex_;
  CondVar submitted_;
  Result result_ ABSL_GUARDED_BY(mutex_);
  std::vector<Work> works_ ABSL_GUARDED_BY(mutex_);
  int submitting_ ABSL_GUARDED_BY(mutex_) = 0;  // Threads inside the group's Submit.
  bool samples_final_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_OPEN_STEP_H_
