// Hands out a data set's samples so that each is used exactly once an epoch, whoever fails.

#ifndef STAYLINE_SAMPLER_H_
#define STAYLINE_SAMPLER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "stayline/manager.h"
#include "stayline/step.h"

namespace stayline {

struct SamplerOptions {
  // Samples in the data set.
  int64_t size = 0;

  // Set one of the two. With a global batch, a step's samples do not depend on how many replicas
  // are up, so failures do not change the result. With a batch per replica, each has constant work.
  int64_t global_batch = 0;
  int64_t replica_batch = 0;

  // Each epoch has an order of its own, drawn from `seed`. The seed heals with the position.
  bool shuffle = true;
  uint64_t seed = 0;

  // The name under which the position is registered with the Manager.
  std::string name = "sampler";

  // If set, an epoch's order is cut into batches of this size, and a share is made of whole ones,
  // one after another; only an epoch's last may be short. Then what is computed from a batch as a
  // whole, as by BatchNorm, does not depend on who is up either. It must divide `global_batch`.
  int64_t fixed_batch = 0;

  // In place of ManagerOptions::max_skipped_samples.
  std::optional<int64_t> max_skipped_samples = {};

  // What to call the sample with an index, if not "sample 37". It runs on the training thread.
  std::function<std::string(int64_t index)> name_of = {};
};

// One replica's part of a step's batch.
struct SampleShare {
  // Indices into the data set. Empty for a member that does not contribute, and for some that do
  // when the step has fewer samples, or fixed batches, than contributors.
  std::vector<int64_t> indices = {};
  // Samples in all shares together. A batch never crosses epochs, so an epoch's last may be short.
  int64_t batch_size = 0;
  // indices.size() / batch_size: the shares' means, weighted so, add up to the batch's mean.
  double weight = 0;
  // The job's seed, and the epoch that the share is from. Random numbers that follow from these and
  // a sample's index are the same whoever draws them.
  uint64_t seed = 0;
  int64_t epoch = 0;
  // Where bad samples have been left out: their positions among `indices` and themselves, in rising
  // order. Fixed batches are cut as if they were there.
  std::vector<int64_t> gaps = {};
  // The sizes of the batches in which to compute `indices`, one after another. A replica that has
  // more than an even share, being fast or making up for another, gets several.
  std::vector<int64_t> batches = {};
  // From MakeUp: as in Survivors.
  size_t finished = 0;
};

struct BatchLimits {
  // Following speed and making up give no member fewer samples, unless an even share is smaller.
  // The same on all replicas.
  int64_t least = 1;
  // No batch has more samples, unless this is 0.
  int64_t most = 0;
};

// The position in the data is replicated state: it heals, and every training step that commits
// moves it by one batch. For the training thread only.
class Sampler {
 public:
  // Registers with `manager`, which must not have started a step and must outlive the sampler.
  static absl::StatusOr<std::unique_ptr<Sampler>> Create(Manager& manager,
                                                         const SamplerOptions& options);

  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;
  virtual ~Sampler() = default;

  // This replica's samples for the open step. Reports their number to the Manager.
  virtual SampleShare Share(const StepInfo& step) = 0;

  // Takes this replica through its part of the open step, in place of Share. It calls `compute` for
  // each batch, which adds to some sums, and then `contribute`, which gives those to
  // Manager::Contribute. If a member is lost it calls both again, for a part of that one's share.
  // Returns as Manager::AwaitContributions does.
  virtual absl::StatusOr<StepInfo> ForEachBatch(
      const StepInfo& step, const std::function<void(std::span<const int64_t> indices)>& compute,
      const std::function<void()>& contribute) = 0;

  // For a loop that cannot use ForEachBatch: this replica's further samples in a step that is
  // `incomplete`, with the rules of Manager::MakeUp. `may_replay` says that any member would get
  // the same gradient from a given batch, random numbers included.
  virtual absl::StatusOr<SampleShare> MakeUp(bool may_replay, bool whole) = 0;

  // Has no effect with a `fixed_batch`.
  virtual void LimitBatches(const BatchLimits& limits) = 0;

  // What Share will give `ahead` steps after `step`, which is open, if nobody fails, joins or
  // leaves till then. For loading samples before they are needed.
  virtual SampleShare ForecastShare(const StepInfo& step, int ahead) const = 0;
  std::vector<int64_t> Forecast(const StepInfo& step, int ahead) const {
    return ForecastShare(step, ahead).indices;
  }

  // Whole epochs done. Healing changes it, so read it after StartStep.
  virtual int64_t epoch() const = 0;

  // The indices of the bad samples that the job leaves out, in rising order. They heal too.
  virtual std::vector<int64_t> skipped() const = 0;

  // The position as bytes, for a checkpoint; and back, before the first step.
  virtual std::string Save() const = 0;
  virtual absl::Status Restore(const std::string& saved) = 0;

 protected:
  Sampler() = default;
};

// The indices from `begin` up to, but not including, `end`.
struct IndexRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  friend bool operator==(const IndexRange&, const IndexRange&) = default;
};

// This replica's part when `count` items, such as a validation set, are split among the step's
// contributors. Parts differ in size by at most one, and who gets which changes from step to step.
IndexRange SplitEvenly(int64_t count, const StepInfo& step);

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_H_
