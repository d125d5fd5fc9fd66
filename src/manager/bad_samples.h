// A member's part in the search for a bad sample, which lighthouse/quorum/fault_search.h leads: it
// puts names to what that has found, and decides whether the job skips those samples or stops.

#ifndef STAYLINE_MANAGER_BAD_SAMPLES_H_
#define STAYLINE_MANAGER_BAD_SAMPLES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "stayline/manager.h"

namespace stayline {

class BadSamples {
 public:
  explicit BadSamples(int64_t max_skipped) : max_skipped_(max_skipped) {}

  absl::Status Register(SampleHooks hooks);
  bool registered() const { return hooks_.has_value(); }

  // For a training step that is about to open in `quorum`. Returns a line for each sample that it
  // skips, or the error with which the job is to stop. All members get the same.
  absl::StatusOr<std::vector<std::string>> Review(const StepInfo& step,
                                                  const protocol::Quorum& quorum) const;
  // Of the share that a trial searches.
  int64_t ShareSize(const StepInfo& trial) const;

 private:
  int64_t max_skipped_;
  std::optional<SampleHooks> hooks_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_BAD_SAMPLES_H_
