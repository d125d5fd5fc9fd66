#include "sampler/dealer.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "base/status.h"
#include "sampler/permutation.h"

namespace stayline {
namespace {

// Who gets which part changes with each step. So the larger parts go round, and a share that was
// handed back does not return to the same member for ever.
Rank OwnerOfPart(int64_t part, const StepInfo& step) {
  return step.contributors[(part + step.number) % std::ssize(step.contributors)];
}

// This replica's part, if it has one.
std::optional<int64_t> OwnPart(const StepInfo& step) {
  for (int64_t part = 0; part < std::ssize(step.contributors); ++part) {
    if (OwnerOfPart(part, step) == step.rank) return part;
  }
  return std::nullopt;
}

}  // namespace

std::string Dealer::Signature() const {
  return absl::StrCat(
      options_.size, options_.shuffle ? " shuffled" : " ordered", " samples in batches of ",
      std::max(options_.global_batch, options_.replica_batch),
      options_.global_batch > 0 ? "" : " a replica",
      options_.fixed_batch > 0 ? absl::StrCat(", cut every ", options_.fixed_batch) : "");
}

SampleShare Dealer::Deal(const StepInfo& step) const {
  SampleShare share = {
      .batch_size = BatchSize(step), .seed = position_.seed(), .epoch = position_.epoch()};
  const std::optional<int64_t> part = OwnPart(step);
  if (!part.has_value()) return share;
  const Permutation order(position_.size(), position_.seed(), position_.epoch());
  for (const IndexRange& range : PositionsOf(*part, step)) {
    for (int64_t at = range.begin; at < range.end; ++at) {
      share.indices.push_back(options_.shuffle ? order.At(at) : at);
    }
  }
  share.weight = static_cast<double>(share.indices.size()) / static_cast<double>(share.batch_size);
  return share;
}

SampleShare Dealer::Forecast(StepInfo step, int ahead) const {
  Dealer later = *this;
  for (int i = 0; i < ahead; ++i) {
    later.position_.Advance(later.BatchSize(step), {});
    step.number = Step(step.number + 1);
    // Joiners sit out one step only.
    step.contributors.clear();
    for (int rank = 0; rank < std::ssize(step.members); ++rank)
      step.contributors.emplace_back(rank);
  }
  return later.Deal(step);
}

void Dealer::Advance(const StepInfo& step, const StepOutcome& outcome) {
  std::vector<IndexRange> unused;
  for (int64_t part = 0; part < std::ssize(step.contributors); ++part) {
    if (!std::ranges::binary_search(outcome.contributors, OwnerOfPart(part, step), {},
                                    &Contribution::rank)) {
      std::ranges::copy(PositionsOf(part, step), std::back_inserter(unused));
    }
  }
  position_.Advance(BatchSize(step), std::move(unused));
}

absl::Status Dealer::Restore(const std::string& saved) {
  ASSIGN_OR_RETURN(Position position, Position::Decode(saved));
  if (position.size() != options_.size) {
    return Error(kBadArgument, "the position was saved for ", position.size(),
                 " samples, and this sampler has ", options_.size);
  }
  position_ = std::move(position);
  return absl::OkStatus();
}

absl::Status Dealer::Adopt(const std::string& saved) {
  ASSIGN_OR_RETURN(const Position position, Position::Decode(saved));
  position_ = position.size() == options_.size ? position : position.Resized(options_.size);
  return absl::OkStatus();
}

int64_t Dealer::BatchSize(const StepInfo& step) const {
  const int64_t wanted =
      options_.global_batch + (options_.replica_batch * std::ssize(step.contributors));
  return std::min(wanted, position_.remaining());
}

// Fixed batches stay whole when they are handed back: a step takes a whole number of them, and an
// epoch's short one stays behind all the others.
std::vector<IndexRange> Dealer::PositionsOf(int64_t part, const StepInfo& step) const {
  const int64_t count = BatchSize(step);
  const int64_t unit = std::max<int64_t>(options_.fixed_batch, 1);
  const IndexRange units = EvenPart((count + unit - 1) / unit, std::ssize(step.contributors), part);
  return position_.Peek({std::min(units.begin * unit, count), std::min(units.end * unit, count)});
}

IndexRange SplitEvenly(int64_t count, const StepInfo& step) {
  const std::optional<int64_t> part = OwnPart(step);
  return part.has_value() ? EvenPart(count, std::ssize(step.contributors), *part) : IndexRange();
}

}  // namespace stayline
