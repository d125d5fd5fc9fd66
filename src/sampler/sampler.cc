#include "stayline/sampler.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"

#include "base/status.h"
#include "sampler/sample_assigner.h"

namespace stayline {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 48;

absl::Status Check(const SamplerOptions& options) {
  if (options.size < 1 || options.size > kMaxSize) {
    return Error(kBadArgument, "the sampler's size is ", options.size,
                 "; it must be from 1 to 2^48");
  }
  const auto [unset, batch] = std::minmax(options.global_batch, options.replica_batch);
  if (unset != 0 || batch < 1 || batch > kMaxSize) {
    return Error(kBadArgument, "the sampler needs either a positive global_batch or a positive ",
                 "replica_batch; they are ", options.global_batch, " and ", options.replica_batch);
  }
  if (const int64_t fixed = options.fixed_batch;
      fixed != 0 && (fixed < 0 || options.global_batch == 0 || options.global_batch % fixed != 0)) {
    return Error(kBadArgument, "fixed_batch is ", fixed, " and global_batch is ",
                 options.global_batch, "; the second must be a positive multiple of the first");
  }
  return absl::OkStatus();
}

SampleHooks HooksOf(const std::shared_ptr<const SampleAssigner>& assigner,
                    const SamplerOptions& options) {
  return {
      .share_size =
          [assigner](const SampleRange& range, Step step) {
            return std::ssize(assigner->IndicesOf({range.shares, range.share, 0, kMaxSize}, step));
          },
      .name =
          [assigner, name_of = options.name_of](const SampleRange& range, Step step) {
            const std::vector<int64_t> indices = assigner->IndicesOf(range, step);
            if (name_of && !indices.empty()) return name_of(indices[0]);
            return "sample " + absl::StrJoin(indices, ", ");
          },
      .skipped = [assigner] { return std::ssize(assigner->position().skipped()); },
      .max_skipped = options.max_skipped_samples};
}

class ManagedSampler final : public Sampler {
 public:
  ManagedSampler(Manager& manager, std::shared_ptr<SampleAssigner> assigner)
      : manager_(manager), assigner_(std::move(assigner)) {}

  SampleShare Share(const StepInfo& step) override {
    step_ = step;
    samples_ = 0;
    return Reported(assigner_->Assign(step));
  }

  absl::StatusOr<StepInfo> ForEachBatch(
      const StepInfo& step, const std::function<void(std::span<const int64_t>)>& compute,
      const std::function<void()>& contribute) override {
    manager_.SetLossPolicy(LossPolicy::kMakeUp);
    for (SampleShare share = Share(step);;) {
      std::span<const int64_t> rest = share.indices;
      for (const int64_t size : share.batches) {
        if (step.shard_count == 1 && !manager_.step_status().ok()) break;
        compute(rest.first(size));
        rest = rest.subspan(size);
      }
      contribute();
      ASSIGN_OR_RETURN(StepInfo now, manager_.AwaitContributions());
      if (!now.incomplete) return now;
      ASSIGN_OR_RETURN(share, MakeUp(/*may_replay=*/false, /*whole=*/true));
    }
  }

  absl::StatusOr<SampleShare> MakeUp(bool may_replay, bool whole) override {
    SampleShare share;
    const auto divide = [&](const Survivors& survivors) -> absl::Status {
      ASSIGN_OR_RETURN(share, assigner_->MakeUp(step_, survivors));
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(manager_.MakeUp(assigner_->Note(step_, may_replay), whole, divide));
    return share.indices.empty() ? share : Reported(std::move(share));
  }

  void LimitBatches(const BatchLimits& limits) override {
    assigner_->LimitBatches(
        {std::max<int64_t>(limits.least, 1), std::max<int64_t>(limits.most, 0)});
  }

  SampleShare ForecastShare(const StepInfo& step, int ahead) const override {
    return assigner_->Forecast(step, ahead);
  }

  int64_t epoch() const override { return assigner_->position().epoch(); }
  std::vector<int64_t> skipped() const override {
    const std::set<int64_t>& indices = assigner_->position().skipped();
    return {indices.begin(), indices.end()};
  }
  std::string Save() const override { return assigner_->position().Encode(); }
  absl::Status Restore(const std::string& saved) override {
    if (manager_.step().quorum == QuorumId()) return assigner_->Restore(saved);
    return Error(kBadArgument, "a sampler's position can be restored only before the first step");
  }

 private:
  SampleShare Reported(SampleShare share) {
    manager_.ReportSamples(samples_ += std::ssize(share.indices));
    return share;
  }

  Manager& manager_;
  const std::shared_ptr<SampleAssigner> assigner_;
  // The latest step, as it began, and this replica's samples in it so far.
  StepInfo step_;
  int64_t samples_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Sampler>> Sampler::Create(Manager& manager,
                                                         const SamplerOptions& options) {
  RETURN_IF_ERROR(Check(options));
  // The Manager's hooks share it, so it may outlive the Sampler.
  const auto assigner = std::make_shared<SampleAssigner>(options);
  RETURN_IF_ERROR(manager.RegisterState(
      options.name,
      {.signature = assigner->Signature(),
       .save = [assigner] { return State{.metadata = assigner->position().Encode()}; },
       .load = [assigner](const std::string& saved) { return assigner->Adopt(saved); }}));
  RETURN_IF_ERROR(manager.RegisterSetting(absl::StrCat("the seed of '", options.name, "'"),
                                          absl::StrCat(options.seed)));
  RETURN_IF_ERROR(manager.RegisterSamples(HooksOf(assigner, options)));
  manager.OnCommit([assigner](const StepInfo& step, const StepOutcome& outcome) {
    assigner->Advance(step, outcome);
  });
  return std::make_unique<ManagedSampler>(manager, assigner);
}

}  // namespace stayline
