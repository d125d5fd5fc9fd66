#include "protocol/save_schedule.h"

#include <algorithm>
#include <utility>

namespace stayline::protocol {
namespace {

constexpr absl::Duration kDefaultInterval = absl::Minutes(10);
// Saves that nobody has asked for take at most 1% of the time, and a sole survivor's 5%.
constexpr int kPartsForUnasked = 100;
constexpr int kPartsForSurvivor = 20;

}  // namespace

void SaveSchedule::OnQuorum(const CheckpointPolicy& policy, std::optional<Step> save_step,
                            bool sole_survivor, absl::Time now) {
  const bool same_rhythm =
      period_.has_value() && policy.every == policy_.every && policy.steps == policy_.steps;
  policy_ = policy;
  first_step_at_ = std::min(first_step_at_, now);
  if (!same_rhythm) period_ = PeriodAt(now);
  save_step_ = save_step;
  sole_survivor_ = sole_survivor;
}

std::optional<Step> SaveSchedule::OnStep(const TrainingStep& step, absl::Time now) {
  const int64_t period = PeriodAt(now);
  const bool asked = policy_.has_schedule() || !policy_.folder.empty();
  const bool by_clock = std::exchange(period_, period) != period &&
                        (asked || (now >= first_step_at_ + kDefaultInterval / 2 &&
                                   Affordable(kPartsForUnasked, now)));
  // A save that failed is not repeated with each attempt at its step.
  const bool retry = step.is_leader && std::exchange(last_led_, step.number) == step.number;
  const bool due = by_clock || (IsNamed(step.number) && !retry);
  if (!step.is_leader) {
    if (due || std::exchange(due_, false)) left_to_leader_ = step.number;
    if (left_to_leader_.has_value() && step.number > *left_to_leader_ + 1) left_to_leader_.reset();
    return std::nullopt;
  }
  // An earlier leader may have died, or turned out to be damaged, before it had saved.
  const std::optional<Step> left = std::exchange(left_to_leader_, std::nullopt);
  const bool at_risk =
      (std::exchange(sole_survivor_, false) && AllowsSurvivor(now)) || save_step_ == step.number;
  due_ |= due;
  if (due_) return std::nullopt;
  return at_risk ? std::max(left, std::optional(step.number)) : left;
}

void SaveSchedule::OnSaved(absl::Time start, absl::Time end) {
  due_ = false;
  last_end_ = end;
  last_cost_ = end - start;
  period_ = PeriodAt(end);  // So that a slow disk leaves some time for training.
}

bool SaveSchedule::SavesAfter(const TrainingStep& step) const {
  return step.is_leader && (due_ || IsNamed(step.number + 1) || save_step_ == step.number + 1);
}

bool SaveSchedule::AllowsSurvivor(absl::Time now) const {
  return Affordable(kPartsForSurvivor, now);
}

int64_t SaveSchedule::PeriodAt(absl::Time time) const {
  const absl::Duration every =
      policy_.every.value_or(policy_.steps > 0 ? absl::InfiniteDuration() : kDefaultInterval);
  return (time - absl::UnixEpoch()) / every;
}

bool SaveSchedule::IsNamed(int64_t step) const {
  return policy_.steps > 0 && step % policy_.steps == 0;
}

bool SaveSchedule::Affordable(int parts, absl::Time now) const {
  return now >= last_end_ + (parts * last_cost_);
}

}  // namespace stayline::protocol
