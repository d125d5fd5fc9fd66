// The rules under Sampler. They need no Manager, so the simulator runs them too. For one thread.

#ifndef STAYLINE_SAMPLER_SAMPLE_ASSIGNER_H_
#define STAYLINE_SAMPLER_SAMPLE_ASSIGNER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "sampler/division.h"
#include "sampler/position.h"
#include "sampler/step_plan.h"
#include "stayline/sampler.h"

namespace stayline {

// The part of a Sampler that is the same on all replicas: it assigns each step's batch.
class SampleAssigner {
 public:
  explicit SampleAssigner(const SamplerOptions& options)
      : options_(options), position_(options.size, options.seed) {}

  const Position& position() const { return position_; }
  std::string Signature() const;

  void LimitBatches(const BatchLimits& limits) { limits_ = limits; }

  SampleShare Assign(const StepInfo& step) const;
  SampleShare Forecast(StepInfo step, int ahead) const;
  // The indices of the samples in `range` at that step, with any that are skipped.
  std::vector<int64_t> IndicesOf(const SampleRange& range, Step step) const;

  // Making up, as in Manager::MakeUp. `step` is as it began.
  std::vector<int64_t> Note(const StepInfo& step, bool may_replay) const;
  absl::StatusOr<SampleShare> MakeUp(const StepInfo& step, const Survivors& survivors);

  // The share of a member that was meant to contribute and did not is assigned again.
  void Advance(const StepInfo& step, const StepOutcome& outcome);
  absl::Status Restore(const std::string& saved);
  // The same, but for another size of data, which only resuming on purpose brings, it begins the
  // epoch again.
  absl::Status Adopt(const std::string& saved);

 private:
  StepPlan PlanOf(const StepInfo& step) const;
  // Each part's samples among the step's.
  std::vector<IndexRange> PartsOf(const StepInfo& step) const;
  IndexRange EvenPartOf(int64_t part, int64_t parts) const;
  // With `capped`, no batch is larger than an even share, which the program has to hold anyway.
  Cutter CutterFor(const StepInfo& step, bool capped) const;
  // A share of the batches with these indices, less the samples that are skipped.
  SampleShare ShareOf(const StepInfo& step, const std::vector<std::vector<int64_t>>& batches) const;
  SampleShare ShareAt(const StepInfo& step, std::span<const IndexRange> batches) const;
  int64_t BatchSize(int64_t parts) const;
  std::vector<int64_t> IndicesAt(IndexRange items) const;
  // The samples that `step` is the first to leave out.
  std::vector<int64_t> NewlySkipped(const StepInfo& step) const;

  SamplerOptions options_;
  Position position_;
  BatchLimits limits_;
  // The latest step in which a share was made up.
  std::optional<std::pair<QuorumId, Step>> made_up_in_;
  StepPlan made_up_;
};

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_SAMPLE_ASSIGNER_H_
