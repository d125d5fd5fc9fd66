#include "cli/restart_policy.h"

#include <algorithm>
#include <utility>

namespace stayline::cli {
namespace {

constexpr int kMostFruitlessLives = 5;
constexpr int kMostForABugThatMoves = 3;
constexpr int64_t kFewSteps = 10;
constexpr absl::Duration kLongestDelay = absl::Minutes(10);

}  // namespace

RestartPolicy::Decision RestartPolicy::OnDeath(const Death& death) {
  const bool again = std::exchange(cause_, death.cause) == death.cause && !death.cause.empty();
  const bool further = death.commits > 0 && death.step > furthest_;
  if (further && !(again && death.commits < kFewSteps)) fruitless_ = -1;
  if (++fruitless_ <= 1) failing_since_ = furthest_ == 0 ? death.job_step : furthest_;
  furthest_ = std::max(furthest_, death.job_step);
  if (fruitless_ == 0) return {};

  int most = kMostFruitlessLives;
  if (again && death.is_bug && !death.among_samples) most = further ? kMostForABugThatMoves : 1;
  return {.delay = std::min(absl::Milliseconds(100 << std::min(fruitless_, 20)), kLongestDelay),
          .hopeless = fruitless_ >= most};
}

}  // namespace stayline::cli
