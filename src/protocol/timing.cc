#include "protocol/timing.h"

#include <algorithm>
#include <utility>

namespace stayline::protocol {
namespace {

constexpr int kStepsOfPatience = 3;
// A process's first steps load and compile, and say little of how far the members may be apart.
constexpr size_t kFirstSteps = 2;
constexpr absl::Duration kFirstPatience = absl::Seconds(20);

}  // namespace

void Timing::OnStart(StepKind kind, absl::Time now) {
  step_ = kind;
  if (!ended_at_.has_value()) since_ = ended_at_.emplace(now);
  if (!pace_.waits) since_ = now;
  if (std::exchange(left_out_, false)) ++pace_.times_late;
}

void Timing::OnCommit(std::span<const Ballot> ballots, Rank own) {
  speed_.OnCommit(ballots, own);
  if (ballots[own].samples > 0) pace_.times_late = 0;
  if (ballots[own].compute_us > 0) compute_times_.Add(absl::Microseconds(ballots[own].compute_us));
}

void Timing::OnEnd(std::optional<QuorumId> committed_in, absl::Time now) {
  // The first step of a quorum has a fault's cost in it, or a heal's.
  if (std::exchange(committed_in_, committed_in) == committed_in && committed_in.has_value()) {
    step_times_.Add(now - *ended_at_);
  }
  step_.reset();
  ended_at_ = since_ = now;
}

void Timing::OnHealed(Step step, absl::Duration time) {
  pace_.healed_to = step;
  pace_.heal_time = time;
}

Pace Timing::Sample(bool waits, absl::Duration slack, absl::Time now) {
  if (!ended_at_.has_value()) return {};
  if (std::exchange(pace_.waits, waits) != waits) since_ = now;
  pace_.span = now - since_;
  pace_.between_steps = !step_.has_value();
  const bool may_run_out = step_ == StepKind::kTrain && slack == absl::ZeroDuration();
  pace_.patience = may_run_out ? Patience() : absl::InfiniteDuration();
  std::array times = compute_times_.values;
  std::ranges::sort(times);
  pace_.compute_time = times[times.size() / 2];
  pace_.slowdown = speed_.slowdown();
  return pace_;
}

// What this replica has itself taken to get here counts too, for the phase may be slow on all.
absl::Duration Timing::Patience() const {
  const absl::Duration longest =
      std::max(std::ranges::max(step_times_.values), since_ - *ended_at_);
  return std::max(kStepsOfPatience * longest,
                  step_times_.count < kFirstSteps ? kFirstPatience : absl::ZeroDuration());
}

}  // namespace stayline::protocol
