// Looks for NaN and infinities in the gradients of one step (G10).
//
// It is the average that counts, since a sender may die before it reports and finite parts can
// overflow. All members get the same bits, so each searches only its own part, and the vote puts
// their findings together.

#ifndef STAYLINE_MANAGER_GRADIENT_CHECK_H_
#define STAYLINE_MANAGER_GRADIENT_CHECK_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "protocol/ballot.h"
#include "stayline/process_group.h"

namespace stayline {

// Thread-safe.
class GradientCheck {
 public:
  struct Options {
    // Search this member's own gradients too, which only says whom to blame.
    bool inputs = false;
    absl::Duration timeout;  // For a GPU.
  };

  explicit GradientCheck(Options options) : inputs_(options.inputs), timeout_(options.timeout) {}

  // Submits the all-reduce. Host memory has been searched by the time that the Work is done, so the
  // caller may free it then.
  Work Submit(ProcessGroup& group, Operation all_reduce);
  // Searches all of an average that has come from an earlier quorum.
  void Search(const Buffer& average);
  void Report(protocol::GradientState state);
  // The all-reduces, which are over, are going to be done again.
  void Reset();
  // For when all of them have succeeded.
  absl::StatusOr<protocol::GradientState> Finish();

 private:
  const bool inputs_;
  const absl::Duration timeout_;

  Mutex mutex_;
  protocol::GradientState state_ ABSL_GUARDED_BY(mutex_) = protocol::GradientState::kFinite;
  // The thread that completes a Work must not wait for a GPU, so these are left to Finish.
  std::vector<Buffer> on_gpu_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_GRADIENT_CHECK_H_
