#include "lighthouse/quorum/job_log.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "base/text.h"

namespace stayline::lighthouse {

void JobLog::Add(const Context& context, const std::string& line) {
  history_.Note(Printable(line, kMaxReasonBytes), context.now);
  context.effects.log.push_back(absl::StrCat("job ", job_, ": ", line));
}

void JobLog::AddCause(const Context& context, const std::string& line) {
  constexpr size_t kMaxCauses = 4;
  Add(context, line);
  if (causes_.size() < kMaxCauses) causes_.push_back(line);
}

bool JobLog::HasCause(const std::string& line) const {
  return std::ranges::count(causes_, line) > 0;
}

std::string JobLog::TakeCauses() {
  if (causes_.empty()) return "its members asked for a new one";
  return absl::StrJoin(std::exchange(causes_, {}), "; ");
}

}  // namespace stayline::lighthouse
