#ifndef STAYLINE_CLI_RESTART_POLICY_H_
#define STAYLINE_CLI_RESTART_POLICY_H_

#include <algorithm>
#include <optional>

#include "absl/time/time.h"

#include "stayline/ids.h"

namespace stayline::cli {

// When to start a replica again that has died by itself.
class RestartPolicy {
 public:
  static constexpr int kMaxFruitlessLives = 5;

  // `last_commit` is the last step that it committed in this life. Returns the delay before the
  // next one, or nothing to give up. A life bears fruit if it commits a step, and either gets
  // further than any before it or is long: so a program that always dies at the same early step is
  // given up too.
  std::optional<absl::Duration> OnDeath(std::optional<Step> last_commit, absl::Duration life) {
    if (last_commit.has_value() && (last_commit > furthest_ || life > absl::Minutes(1))) {
      furthest_ = std::max(furthest_, last_commit);
      fruitless_ = 0;
      return absl::ZeroDuration();
    }
    if (++fruitless_ == kMaxFruitlessLives) return std::nullopt;
    return absl::Milliseconds(100 << fruitless_);
  }

 private:
  std::optional<Step> furthest_;
  int fruitless_ = 0;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RESTART_POLICY_H_
