// Who computes which batches of a step, and how that changes when a share is made up.
//
// Each survivor says which batches it has, and all divide the rest alike. So it does not matter
// which losses each has heard of, nor whether it saw the last division through.

#ifndef STAYLINE_SAMPLER_STEP_PLAN_H_
#define STAYLINE_SAMPLER_STEP_PLAN_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"

#include "sampler/division.h"
#include "stayline/manager.h"

namespace stayline {

// A `step` here is as it began.
struct StepPlan {
  // This replica's note for Manager::MakeUp. `micro_batch` is its own limit on a batch, or 0.
  std::vector<int64_t> Note(const StepInfo& step, int64_t micro_batch, bool may_replay) const;

  // The plan after a loss. Each member's further batches come after those in its note. `cutter` is
  // for them, before any member's own limit.
  absl::StatusOr<StepPlan> After(const StepInfo& step, const Survivors& survivors,
                                 Cutter cutter) const;

  std::vector<IndexRange> BatchesOf(const ReplicaName& member) const;

  int64_t samples = 0;
  int64_t round = 0;  // How often shares have been made up.
  std::map<ReplicaName, std::vector<IndexRange>> batches = {};
};

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_STEP_PLAN_H_
