#include "sampler/sample_assigner.h"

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

std::string SampleAssigner::Signature() const {
  return absl::StrCat(
      options_.size, options_.shuffle ? " shuffled" : " ordered", " samples in batches of ",
      std::max(options_.global_batch, options_.replica_batch),
      options_.global_batch > 0 ? "" : " a replica",
      options_.fixed_batch > 0 ? absl::StrCat(", cut every ", options_.fixed_batch) : "");
}

SampleShare SampleAssigner::Assign(const StepInfo& step) const {
  const std::optional<int64_t> part = OwnPart(step);
  if (!part.has_value()) return ShareOf(step, {});
  const Cutter cutter = CutterFor(step, !step.speeds.empty());
  if (!step.trial.has_value()) return ShareAt(step, cutter.Cut(PartsOf(step)[*part]));
  const std::vector<int64_t> indices = IndicesOf(*step.trial, step.number);
  std::vector<std::vector<int64_t>> batches;
  for (const auto [begin, end] : cutter.Cut({0, std::ssize(indices)})) {
    batches.emplace_back(indices.begin() + begin, indices.begin() + end);
  }
  return ShareOf(step, batches);
}

SampleShare SampleAssigner::ShareAt(const StepInfo& step,
                                    std::span<const IndexRange> batches) const {
  std::vector<std::vector<int64_t>> indices;
  for (const IndexRange& batch : batches) indices.push_back(IndicesAt(batch));
  return ShareOf(step, indices);
}

SampleShare SampleAssigner::ShareOf(const StepInfo& step,
                                    const std::vector<std::vector<int64_t>>& batches) const {
  SampleShare share = {.batch_size = BatchSize(std::ssize(step.contributors)),
                       .seed = position_.seed(),
                       .epoch = position_.epoch()};
  const std::vector<int64_t> newly = NewlySkipped(step);
  for (const std::vector<int64_t>& batch : batches) {
    const int64_t before = std::ssize(share.indices);
    for (const int64_t index : batch) {
      if (position_.skipped().contains(index) || std::ranges::count(newly, index) > 0) {
        share.gaps.push_back(std::ssize(share.indices) + std::ssize(share.gaps));
      } else {
        share.indices.push_back(index);
      }
    }
    if (std::ssize(share.indices) > before)
      share.batches.push_back(std::ssize(share.indices) - before);
  }
  if (!share.indices.empty()) {
    share.weight =
        static_cast<double>(share.indices.size()) / static_cast<double>(share.batch_size);
  }
  return share;
}

StepPlan SampleAssigner::PlanOf(const StepInfo& step) const {
  if (made_up_in_ == std::pair(step.quorum, step.number)) return made_up_;
  StepPlan plan = {.samples = BatchSize(std::ssize(step.contributors))};
  const Cutter cutter = CutterFor(step, !step.speeds.empty());
  const std::vector<IndexRange> parts = PartsOf(step);
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    plan.batches[step.members[OwnerOfPart(part, step)]] = cutter.Cut(parts[part]);
  }
  return plan;
}

std::vector<int64_t> SampleAssigner::Note(const StepInfo& step, bool may_replay) const {
  return PlanOf(step).Note(step, limits_.most, may_replay);
}

absl::StatusOr<SampleShare> SampleAssigner::MakeUp(const StepInfo& step,
                                                   const Survivors& survivors) {
  const StepPlan before = PlanOf(step);
  ASSIGN_OR_RETURN(made_up_, before.After(step, survivors, CutterFor(step, true)));
  made_up_in_ = {step.quorum, step.number};
  const ReplicaName& self = step.members[step.rank];
  const std::vector<IndexRange> own = made_up_.BatchesOf(self);
  const size_t done = std::min(before.BatchesOf(self).size(), own.size());
  SampleShare share = ShareAt(step, std::span(own).subspan(done));
  share.finished = survivors.finished;
  return share;
}

SampleShare SampleAssigner::Forecast(StepInfo step, int ahead) const {
  SampleAssigner later = *this;
  for (int i = 0; i < ahead; ++i) {
    for (const int64_t index : later.NewlySkipped(step)) later.position_.Skip(index);
    later.position_.Advance(later.BatchSize(std::ssize(step.contributors)), {});
    step.number = Step(step.number + 1);
    step.trial.reset();
    step.skipped.clear();
    // Joiners sit out one step only.
    step.contributors.clear();
    for (int rank = 0; rank < std::ssize(step.members); ++rank)
      step.contributors.emplace_back(rank);
  }
  return later.Assign(step);
}

std::vector<int64_t> SampleAssigner::IndicesOf(const SampleRange& range, Step step) const {
  if (range.control > 0) {
    return {
        Permutation(position_.size(), position_.seed(), step).At(range.control % position_.size())};
  }
  if (range.share < 0 || range.share >= range.shares) return {};
  const int64_t part = (range.share + range.shares - (step % range.shares)) % range.shares;
  const std::vector<int64_t> share = IndicesAt(EvenPartOf(part, range.shares));
  const int64_t end = std::min(range.end, std::ssize(share));
  return {share.begin() + std::min(range.begin, end), share.begin() + end};
}

std::vector<int64_t> SampleAssigner::NewlySkipped(const StepInfo& step) const {
  std::vector<int64_t> indices;
  for (const SampleRange& sample : step.skipped) {
    std::ranges::copy(IndicesOf(sample, step.number), std::back_inserter(indices));
  }
  return indices;
}

void SampleAssigner::Advance(const StepInfo& step, const StepOutcome& outcome) {
  for (const int64_t index : NewlySkipped(step)) position_.Skip(index);
  const auto is_skipped = [this](int64_t index) { return position_.skipped().contains(index); };
  std::vector<IndexRange> unused;
  if (outcome.contributors.size() < step.contributors.size()) {
    const StepPlan plan = PlanOf(step);
    std::vector<IndexRange> used;
    for (const Contribution& part : outcome.contributors) {
      std::ranges::copy(plan.BatchesOf(step.members[part.rank]), std::back_inserter(used));
    }
    for (const IndexRange& items : Complement(plan.samples, used)) {
      if (std::ranges::all_of(IndicesAt(items), is_skipped)) continue;
      std::ranges::copy(position_.Peek(items), std::back_inserter(unused));
    }
  }
  position_.Advance(BatchSize(std::ssize(step.contributors)), std::move(unused));
}

absl::Status SampleAssigner::Restore(const std::string& saved) {
  ASSIGN_OR_RETURN(Position position, Position::Decode(saved));
  if (position.size() != options_.size) {
    return Error(kBadArgument, "the position was saved for ", position.size(),
                 " samples, and this sampler has ", options_.size);
  }
  position_ = std::move(position);
  return absl::OkStatus();
}

absl::Status SampleAssigner::Adopt(const std::string& saved) {
  ASSIGN_OR_RETURN(const Position position, Position::Decode(saved));
  position_ = position.size() == options_.size ? position : position.Resized(options_.size);
  return absl::OkStatus();
}

int64_t SampleAssigner::BatchSize(int64_t parts) const {
  return std::min(options_.global_batch + (options_.replica_batch * parts), position_.remaining());
}

std::vector<int64_t> SampleAssigner::IndicesAt(IndexRange items) const {
  const Permutation order(position_.size(), position_.seed(), position_.epoch());
  std::vector<int64_t> indices;
  for (const IndexRange& range : position_.Peek(items)) {
    for (int64_t at = range.begin; at < range.end; ++at) {
      indices.push_back(options_.shuffle ? order.At(at) : at);
    }
  }
  return indices;
}

// Fixed batches stay whole when they are handed back: a step takes a whole number of them, and an
// epoch's short one stays behind all the others.
IndexRange SampleAssigner::EvenPartOf(int64_t part, int64_t parts) const {
  const int64_t count = BatchSize(parts);
  const int64_t unit = std::max<int64_t>(options_.fixed_batch, 1);
  const IndexRange units = EvenPart((count + unit - 1) / unit, parts, part);
  return {std::min(units.begin * unit, count), std::min(units.end * unit, count)};
}

std::vector<IndexRange> SampleAssigner::PartsOf(const StepInfo& step) const {
  const int64_t parts = std::ssize(step.contributors);
  std::vector<IndexRange> ranges;
  if (step.speeds.empty() || options_.global_batch == 0) {
    for (int64_t part = 0; part < parts; ++part) ranges.push_back(EvenPartOf(part, parts));
    return ranges;
  }
  const int64_t count = BatchSize(parts);
  const int64_t unit = std::max<int64_t>(options_.fixed_batch, 1);
  const int64_t least = options_.fixed_batch > 0 ? 1 : limits_.least;
  const std::vector<int64_t> units = Apportion((count + unit - 1) / unit, step.speeds, least);
  for (int64_t part = 0, begin = 0; part < parts; ++part) {
    const int64_t end = std::min(begin + (unit * units[(part + step.number) % parts]), count);
    ranges.push_back({std::exchange(begin, end), end});
  }
  return ranges;
}

Cutter SampleAssigner::CutterFor(const StepInfo& step, bool capped) const {
  if (!capped) return {options_.fixed_batch, limits_.most};
  const int64_t parts = std::ssize(step.contributors);
  const int64_t even = options_.replica_batch + ((options_.global_batch + parts - 1) / parts);
  return {options_.fixed_batch, limits_.most > 0 ? std::min(limits_.most, even) : even,
          limits_.least};
}

IndexRange SplitEvenly(int64_t count, const StepInfo& step) {
  const std::optional<int64_t> part = OwnPart(step);
  return part.has_value() ? EvenPart(count, std::ssize(step.contributors), *part) : IndexRange();
}

}  // namespace stayline
