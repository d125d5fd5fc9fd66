// All replicas run one program, and so tend to say the same thing at the same time.

#ifndef STAYLINE_CLI_REPEATS_H_
#define STAYLINE_CLI_REPEATS_H_

#include <algorithm>
#include <deque>
#include <string>

#include "absl/time/time.h"

#include "base/clock.h"

namespace stayline::cli {

class Repeats {
 public:
  // False if another speaker has said `text` a moment ago.
  bool IsNew(const std::string& text, const std::string& speaker) {
    constexpr size_t kMostRemembered = 256;
    const absl::Time now = SteadyNow();
    while (!said_.empty() && (said_.size() > kMostRemembered || said_.front().until < now)) {
      said_.pop_front();
    }
    const bool is_repeat = std::ranges::any_of(
        said_, [&](const Said& earlier) { return earlier.text == text && earlier.by != speaker; });
    if (!is_repeat) said_.push_back({text, speaker, now + absl::Seconds(10)});
    return !is_repeat;
  }

 private:
  struct Said {
    std::string text;
    std::string by;
    absl::Time until;
  };

  std::deque<Said> said_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_REPEATS_H_
