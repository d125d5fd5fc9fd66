#include "stayline/sampler.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"

#include "base/status.h"
#include "sampler/dealer.h"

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

SampleHooks HooksOf(const std::shared_ptr<const Dealer>& dealer, const SamplerOptions& options) {
  return {
      .share_size =
          [dealer](const SampleRange& range, Step step) {
            return std::ssize(dealer->IndicesOf({range.shares, range.share, 0, kMaxSize}, step));
          },
      .name =
          [dealer](const SampleRange& range, Step step) {
            return "sample " + absl::StrJoin(dealer->IndicesOf(range, step), ", ");
          },
      .skipped = [dealer] { return std::ssize(dealer->position().skipped()); },
      .max_skipped = options.max_skipped_samples};
}

class ManagedSampler final : public Sampler {
 public:
  ManagedSampler(Manager& manager, std::shared_ptr<Dealer> dealer)
      : manager_(manager), dealer_(std::move(dealer)) {}

  SampleShare Share(const StepInfo& step) override {
    SampleShare share = dealer_->Deal(step);
    manager_.ReportSamples(std::ssize(share.indices));
    return share;
  }

  SampleShare ForecastShare(const StepInfo& step, int ahead) const override {
    return dealer_->Forecast(step, ahead);
  }

  int64_t epoch() const override { return dealer_->position().epoch(); }
  std::vector<int64_t> skipped() const override {
    const std::set<int64_t>& indices = dealer_->position().skipped();
    return {indices.begin(), indices.end()};
  }
  std::string Save() const override { return dealer_->position().Encode(); }
  absl::Status Restore(const std::string& saved) override {
    if (manager_.step().quorum == QuorumId()) return dealer_->Restore(saved);
    return Error(kBadArgument, "a sampler's position can be restored only before the first step");
  }

 private:
  Manager& manager_;
  const std::shared_ptr<Dealer> dealer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Sampler>> Sampler::Create(Manager& manager,
                                                         const SamplerOptions& options) {
  RETURN_IF_ERROR(Check(options));
  // The Manager's hooks share it, so it may outlive the Sampler.
  const auto dealer = std::make_shared<Dealer>(options);
  RETURN_IF_ERROR(manager.RegisterState(
      options.name, {.signature = dealer->Signature(),
                     .save = [dealer] { return State{.metadata = dealer->position().Encode()}; },
                     .load = [dealer](const std::string& saved) { return dealer->Adopt(saved); }}));
  RETURN_IF_ERROR(manager.RegisterSetting(absl::StrCat("the seed of '", options.name, "'"),
                                          absl::StrCat(options.seed)));
  RETURN_IF_ERROR(manager.RegisterSamples(HooksOf(dealer, options)));
  manager.OnCommit([dealer](const StepInfo& step, const StepOutcome& outcome) {
    dealer->Advance(step, outcome);
  });
  return std::make_unique<ManagedSampler>(manager, dealer);
}

}  // namespace stayline
