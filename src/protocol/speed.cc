#include "protocol/speed.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

namespace stayline::protocol {
namespace {

// A replica differs if it has been this much slower, or faster, in each of so many steps. Being
// faster takes more, as one that has a processor to itself is so at no cost to the others.
struct Streak {
  size_t steps;
  double slower;
  double faster;
};
constexpr std::array<Streak, 2> kStreaks = {{{4, 2.5, 3}, {24, 1.25, 2.5}}};
// A smaller difference in a step is not worth a second batch.
constexpr double kLeastGapUs = 10e3;
constexpr double kSmoothing = 0.25;
// The speed stays while the estimate is this near to it, so that loaders can work ahead.
constexpr double kLeastChange = 1.05;
constexpr double kAlike = 1.1;
constexpr double kMostUnlike = 256;

bool Within(double factor, double one, double other) {
  return one < factor * other && other < factor * one;
}

bool IsTimed(const Ballot& ballot) { return ballot.samples > 0 && ballot.compute_us > 0; }

double TimeForASample(const Ballot& ballot) {
  return ballot.compute_us / static_cast<double>(ballot.samples);
}

}  // namespace

std::vector<int> SpeedsIn(std::span<const Ballot> ballots) {
  const auto [slowest, fastest] = std::ranges::minmax_element(ballots, {}, &Ballot::speed);
  std::vector<int> speeds;
  if (slowest->speed == 0 || slowest->speed == fastest->speed) return speeds;
  for (const Ballot& ballot : ballots) {
    speeds.push_back(static_cast<int>(std::min<double>(ballot.speed, kUsualSpeed * kMostUnlike)));
  }
  return speeds;
}

void SpeedEstimate::OnCommit(std::span<const Ballot> ballots, Rank own) {
  if (!IsTimed(ballots[own])) return;
  if (slowdown_ == 1 &&
      std::ranges::max(ballots, {}, &Ballot::compute_us).compute_us < kLeastGapUs) {
    return ratios_.clear();
  }
  std::vector<double> times;
  for (const Ballot& ballot : ballots) {
    if (IsTimed(ballot)) times.push_back(TimeForASample(ballot));
  }
  const auto median = times.begin() + ((std::ssize(times) - 1) / 2);
  std::ranges::nth_element(times, median);
  const double time = TimeForASample(ballots[own]);
  const double gap = std::abs(time - *median) * static_cast<double>(ballots[own].samples);
  const double ratio = std::clamp(time / *median, 1 / kMostUnlike, kMostUnlike);
  ratios_.push_front(slowdown_ == 1 && gap < kLeastGapUs ? 1 : ratio);
  if (ratios_.size() > kStreaks.back().steps) ratios_.pop_back();

  if (slowdown_ == 1 && !DiffersSteadily()) return;
  // The median of the last three, so that a single odd step moves nothing.
  std::array<double, 3> latest = {ratios_[0], ratios_[1], ratios_[2]};
  std::ranges::sort(latest);
  smoothed_ = slowdown_ == 1 ? latest[1] : smoothed_ * std::pow(latest[1] / smoothed_, kSmoothing);
  if (!Within(kLeastChange, smoothed_, slowdown_)) slowdown_ = smoothed_;
  if (Within(kAlike, smoothed_, 1)) slowdown_ = 1;
}

uint32_t SpeedEstimate::speed() const {
  return static_cast<uint32_t>(std::lround(kUsualSpeed / slowdown_));
}

bool SpeedEstimate::DiffersSteadily() const {
  return std::ranges::any_of(kStreaks, [this](const Streak& streak) {
    if (ratios_.size() < streak.steps) return false;
    const auto [least, most] = std::ranges::minmax(ratios_ | std::views::take(streak.steps));
    return least >= streak.slower || most <= 1 / streak.faster;
  });
}

}  // namespace stayline::protocol
