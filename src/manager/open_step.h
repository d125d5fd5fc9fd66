// The collectives of one step, from StartStep to Commit.

#ifndef STAYLINE_MANAGER_OPEN_STEP_H_
#define STAYLINE_MANAGER_OPEN_STEP_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"

#include "base/mutex.h"
#include "protocol/vote.h"
#include "stayline/manager.h"

namespace stayline {

// Thread-safe.
class OpenStep {
 public:
  struct Result {
    absl::Status error;
    protocol::Choice choice = protocol::Choice::kYes;
    int64_t samples = 0;
  };

  // `group` is configured for the step's quorum.
  OpenStep(const StepInfo& info, ProcessGroup& group);

  void ReportSamples(int64_t samples);
  // Submits `operation`, and divides its output as `average` says.
  Work Submit(Operation operation, Average average);
  // Returns false if that comes too late.
  bool Veto(const absl::Status& error);

  absl::Status status() const;
  // Whether anything has happened that the other members will expect a vote on.
  bool touched() const;

  // Waits for all operations. Later ones are refused.
  Result Close();

 private:
  // Every member's samples. They are exchanged once a step, ahead of the first average.
  struct Census {
    std::shared_ptr<const std::vector<int64_t>> samples;
    Work gathered;
  };

  Census TakeCensus(int64_t own_samples);
  Work SubmitAverage(Operation sum, Average average) ABSL_EXCLUSIVE_LOCKS_REQUIRED(submit_mutex_);
  // Keeps the first error, and aborts the group so that no member waits for this one.
  // Returns false if the step is closed.
  bool Fail(const absl::Status& error, protocol::Choice choice);

  ProcessGroup& group_;
  const Rank rank_;
  const int size_;
  const bool contributes_;

  // Held while submitting, so that the census and the operation after it stay together.
  Mutex submit_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::optional<Census> census_ ABSL_GUARDED_BY(submit_mutex_);

  mutable Mutex mutex_;
  Result result_ ABSL_GUARDED_BY(mutex_);
  std::vector<Work> works_ ABSL_GUARDED_BY(mutex_);
  bool samples_final_ ABSL_GUARDED_BY(mutex_) = false;
  bool accepting_ ABSL_GUARDED_BY(mutex_) = true;  // Until Close begins.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;    // Once Close has taken the result.
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_OPEN_STEP_H_
