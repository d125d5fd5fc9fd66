// The rules under Sampler. They need no Manager, so the simulator runs them too. For one thread.

#ifndef STAYLINE_SAMPLER_SAMPLE_ASSIGNER_H_
#define STAYLINE_SAMPLER_SAMPLE_ASSIGNER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "sampler/position.h"
#include "stayline/sampler.h"

namespace stayline {

// The part of a Sampler that is the same on all replicas: it assigns each step's batch.
class SampleAssigner {
 public:
  explicit SampleAssigner(const SamplerOptions& options)
      : options_(options), position_(options.size, options.seed) {}

  const Position& position() const { return position_; }
  std::string Signature() const;

  SampleShare Assign(const StepInfo& step) const;
  SampleShare Forecast(StepInfo step, int ahead) const;
  // The indices of the samples in `range` at that step, with any that are skipped.
  std::vector<int64_t> IndicesOf(const SampleRange& range, Step step) const;
  // The share of a member that was meant to contribute and did not is assigned again.
  void Advance(const StepInfo& step, const StepOutcome& outcome);
  absl::Status Restore(const std::string& saved);
  // The same, but for another size of data, which only resuming on purpose brings, it begins the
  // epoch again.
  absl::Status Adopt(const std::string& saved);

 private:
  int64_t BatchSize(int64_t parts) const;
  // Where in the epoch's order one of the parts of the step's batch lies, and what lies there.
  std::vector<IndexRange> PositionsOf(int64_t part, int64_t parts) const;
  std::vector<int64_t> IndicesAt(const std::vector<IndexRange>& positions) const;
  // The samples that `step` is the first to leave out.
  std::vector<int64_t> NewlySkipped(const StepInfo& step) const;

  SamplerOptions options_;
  Position position_;
};

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_SAMPLE_ASSIGNER_H_
