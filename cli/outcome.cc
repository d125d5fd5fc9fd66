#include "cli/outcome.h"

#include <cstring>

#include "absl/strings/str_cat.h"

#include "stayline/errors.h"

namespace stayline::cli {

Outcome::Verdict Outcome::Judge() const {
  if (!failure_after_finish.empty()) {
    const std::string why =
        signal != 0 ? absl::StrCat(", as the launcher got SIG", sigabbrev_np(signal)) : "";
    return {1, absl::StrCat("after the job had finished, ", failure_after_finish, why)};
  }
  if (finished && !job_stopped) return {};
  if (!failure.empty()) return {1, failure};
  const std::string request = signal != 0 ? absl::StrCat("SIG", sigabbrev_np(signal)) : "a drain";
  if (drained && (drain_failure.empty() || saved_step >= steps)) return {kExitDrained, request};
  if (signal != 0) {
    return {128 + signal,
            absl::StrCat(request, drain_failure.empty() ? "" : ", and then ", drain_failure)};
  }
  if (had_manager) return {1, early_exit};
  return {1,
          "no replica made a Manager, so the program ran as separate copies and not as one job; "
          "make one with stayline.Manager(), as in the tutorial"};
}

}  // namespace stayline::cli
