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

void SaveSchedule::OnStep(const TrainingStep& step, absl::Time now) {
  const int64_t period = PeriodAt(now);
  const bool asked = policy_.has_schedule() || !policy_.folder.empty();
  const bool affordable =
      now >= std::max(first_step_at_ + kDefaultInterval / 2, may_save_unasked_at_);
  due_ |= std::exchange(period_, period) != period && (asked || affordable);
  if (!step.is_leader) {
    left_to_leader_ = std::exchange(due_, false) || IsNamed(step.number) || step.somebody_saves;
    at_risk_ = false;
    return;
  }
  // An earlier leader may have died, or turned out to be damaged, before it had saved.
  due_ |= std::exchange(left_to_leader_, false);
  at_risk_ |=
      (std::exchange(sole_survivor_, false) && AllowsSurvivor(now)) || save_step_ == step.number;
}

void SaveSchedule::OnWritten(absl::Duration cost, absl::Time now) {
  may_save_unasked_at_ = now + (kPartsForUnasked * cost);
}

void SaveSchedule::OnSecured(absl::Duration pause, absl::Time now) {
  at_risk_ = false;
  survivor_may_save_at_ = now + (kPartsForSurvivor * pause);
}

int64_t SaveSchedule::PeriodAt(absl::Time time) const {
  const absl::Duration every =
      policy_.every.value_or(policy_.steps > 0 ? absl::InfiniteDuration() : kDefaultInterval);
  return (time - absl::UnixEpoch()) / every;
}

}  // namespace stayline::protocol
