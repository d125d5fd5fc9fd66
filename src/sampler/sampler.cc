#include "stayline/sampler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/status.h"
#include "sampler/permutation.h"
#include "sampler/position.h"

namespace stayline {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 48;

// Who gets which part changes with each step. So the larger parts go round, and a share that was
// handed back does not return to the same member for ever.
Rank OwnerOfPart(int64_t part, const StepInfo& step) {
  return step.contributors[(part + step.number) % std::ssize(step.contributors)];
}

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
  return absl::OkStatus();
}

// The replicated part. The Manager's hooks share it, so it may outlive the Sampler.
class Dealer {
 public:
  explicit Dealer(const SamplerOptions& options)
      : options_(options), position_(options.size, options.seed) {}

  const Position& position() const { return position_; }

  std::string Signature() const {
    return absl::StrCat(options_.size, options_.shuffle ? " shuffled" : " ordered",
                        " samples in batches of ",
                        std::max(options_.global_batch, options_.replica_batch),
                        options_.global_batch > 0 ? "" : " a replica");
  }

  SampleShare Deal(const StepInfo& step) const {
    SampleShare share = {.batch_size = BatchSize(step)};
    const Permutation order(position_.size(), position_.seed(), position_.epoch());
    for (const IndexRange& range : position_.Peek(SplitEvenly(share.batch_size, step))) {
      for (int64_t at = range.begin; at < range.end; ++at) {
        share.indices.push_back(options_.shuffle ? order.At(at) : at);
      }
    }
    share.weight =
        static_cast<double>(share.indices.size()) / static_cast<double>(share.batch_size);
    return share;
  }

  // The share of a member that was meant to contribute and did not is dealt again.
  void Advance(const StepInfo& step, const StepOutcome& outcome) {
    const int64_t batch = BatchSize(step);
    const int64_t parts = std::ssize(step.contributors);
    std::vector<IndexRange> unused;
    for (int64_t part = 0; part < parts; ++part) {
      if (!std::ranges::binary_search(outcome.contributors, OwnerOfPart(part, step), {},
                                      &Contribution::rank)) {
        std::ranges::copy(position_.Peek(EvenPart(batch, parts, part)), std::back_inserter(unused));
      }
    }
    position_.Advance(batch, std::move(unused));
  }

  absl::Status Restore(const std::string& saved) {
    ASSIGN_OR_RETURN(Position position, Position::Decode(saved));
    if (position.size() != options_.size) {
      return Error(kBadArgument, "the position was saved for ", position.size(),
                   " samples, and this sampler has ", options_.size);
    }
    position_ = std::move(position);
    return absl::OkStatus();
  }

 private:
  int64_t BatchSize(const StepInfo& step) const {
    const int64_t wanted =
        options_.global_batch + (options_.replica_batch * std::ssize(step.contributors));
    return std::min(wanted, position_.remaining());
  }

  const SamplerOptions options_;
  Position position_;
};

class ManagedSampler final : public Sampler {
 public:
  ManagedSampler(Manager& manager, std::shared_ptr<Dealer> dealer)
      : manager_(manager), dealer_(std::move(dealer)) {}

  SampleShare Share(const StepInfo& step) override {
    SampleShare share = dealer_->Deal(step);
    manager_.ReportSamples(std::ssize(share.indices));
    return share;
  }

  int64_t epoch() const override { return dealer_->position().epoch(); }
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
  const auto dealer = std::make_shared<Dealer>(options);
  RETURN_IF_ERROR(manager.RegisterState(
      options.name,
      {.signature = dealer->Signature(),
       .save = [dealer] { return State{.metadata = dealer->position().Encode()}; },
       .load = [dealer](const std::string& saved) { return dealer->Restore(saved); }}));
  manager.OnCommit([dealer](const StepInfo& step, const StepOutcome& outcome) {
    dealer->Advance(step, outcome);
  });
  return std::make_unique<ManagedSampler>(manager, dealer);
}

IndexRange SplitEvenly(int64_t count, const StepInfo& step) {
  const int64_t parts = std::ssize(step.contributors);
  for (int64_t part = 0; part < parts; ++part) {
    if (OwnerOfPart(part, step) == step.rank) return EvenPart(count, parts, part);
  }
  return {};
}

}  // namespace stayline
