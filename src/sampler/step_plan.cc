#include "sampler/step_plan.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "base/status.h"

namespace stayline {
namespace {

// The places in a note. The ends of the member's batches come last.
enum NoteField : uint8_t { kRound, kMicroBatch, kMayReplay, kBatches };

// Two deaths in a step are often unrelated. After a third, each in the samples of the one before,
// the step is retried, which starts the search for a bad sample.
constexpr int kMostRounds = 2;

std::vector<IndexRange> BatchesIn(const std::vector<int64_t>& note) {
  std::vector<IndexRange> batches;
  for (size_t i = kBatches; i + 1 < note.size(); i += 2) batches.push_back({note[i], note[i + 1]});
  return batches;
}

// The cuts of `plan` are those that have been averaged: that took the contributions of all members,
// which they make only once they have the same plan.
std::vector<IndexRange> BatchesWithin(const std::vector<IndexRange>& ranges, const StepPlan& plan) {
  const auto is_within = [&](const IndexRange& batch) {
    return std::ranges::any_of(ranges, [&](const IndexRange& range) {
      return range.begin <= batch.begin && batch.begin < range.end;
    });
  };
  std::vector<IndexRange> found;
  for (const auto& [owner, batches] : plan.batches) {
    std::ranges::copy_if(batches, std::back_inserter(found), is_within);
  }
  std::ranges::sort(found, {}, &IndexRange::begin);
  return found;
}

// Narrows `cutter` to what all survivors can hold, and gives the round that is beginning.
absl::StatusOr<int64_t> AgreeOnTerms(const Survivors& survivors, Cutter& cutter) {
  int64_t round = 0;
  std::set<int64_t> micro_batches;
  bool may_replay = false;
  for (const auto& [name, has_samples, note] : survivors.members) {
    if (note.size() < kBatches) return Error(kRanksDisagree, name.text, " has another sampler");
    round = std::max(round, note[kRound] + 1);
    micro_batches.insert(note[kMicroBatch]);
    if (note[kMicroBatch] > 0) cutter.most = std::min(cutter.most, note[kMicroBatch]);
    may_replay |= note[kMayReplay] != 0;
    if (survivors.partly_averaged && !has_samples && note.size() > kBatches) {
      return Error(kAborted, name.text, " has handed its share back");
    }
  }
  if (round > kMostRounds) return Error(kAborted, "members keep dying of the same samples");
  if (survivors.partly_averaged && (!may_replay || micro_batches.size() > 1)) {
    return Error(
        kAborted,
        "some gradients have been averaged, and the lost batches may not give the same ones here");
  }
  return round;
}

}  // namespace

std::vector<int64_t> StepPlan::Note(const StepInfo& step, int64_t micro_batch,
                                    bool may_replay) const {
  std::vector<int64_t> note = {round, micro_batch, may_replay ? 1 : 0};
  for (const auto [begin, end] : BatchesOf(step.members[step.rank]))
    note.insert(note.end(), {begin, end});
  return note;
}

absl::StatusOr<StepPlan> StepPlan::After(const StepInfo& step, const Survivors& survivors,
                                         Cutter cutter) const {
  StepPlan next = {.samples = samples};
  ASSIGN_OR_RETURN(next.round, AgreeOnTerms(survivors, cutter));
  std::vector<IndexRange> held;
  std::vector<Taker> takers;
  std::vector<ReplicaName> names;
  for (const auto& [name, has_samples, note] : survivors.members) {
    const auto place =
        std::ranges::find(step.contributors, name, [&](Rank rank) { return step.members[rank]; });
    std::vector<IndexRange> own = BatchesIn(note);
    // The sums of a joiner that sits out, and of a member that has handed its share back, are void.
    if (place == step.contributors.end() || (!has_samples && !own.empty())) continue;
    held.insert(held.end(), own.begin(), own.end());
    takers.push_back(
        {step.speeds.empty() ? 1 : step.speeds[place - step.contributors.begin()], std::move(own)});
    names.push_back(name);
  }
  if (takers.empty()) return Error(kAborted, "no member is left that can take the lost samples");

  const std::vector<IndexRange> lost = Complement(samples, held);
  if (survivors.partly_averaged) {
    DealWhole(BatchesWithin(lost, *this), takers);
  } else if (cutter.fixed > 0) {
    std::vector<IndexRange> whole;
    for (const IndexRange& range : lost)
      std::ranges::copy(cutter.Cut(range), std::back_inserter(whole));
    DealWhole(whole, takers);
  } else {
    DealFinely(lost, cutter, takers);
  }
  for (size_t i = 0; i < takers.size(); ++i) next.batches[names[i]] = std::move(takers[i].batches);
  return next;
}

std::vector<IndexRange> StepPlan::BatchesOf(const ReplicaName& member) const {
  const auto found = batches.find(member);
  return found == batches.end() ? std::vector<IndexRange>() : found->second;
}

}  // namespace stayline
