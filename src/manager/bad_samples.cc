#include "manager/bad_samples.h"

#include <utility>

#include "base/status.h"

namespace stayline {

absl::Status BadSamples::Register(SampleHooks hooks) {
  if (!hooks.share_size || !hooks.name || !hooks.skipped) {
    return Error(kBadArgument, "the sample hooks need share_size, name and skipped");
  }
  if (hooks.max_skipped < 0 && hooks.max_skipped.has_value()) {
    return Error(kBadArgument, "max_skipped_samples is ", *hooks.max_skipped, "; the least is 0");
  }
  if (!hooks_.has_value()) {
    max_skipped_ = hooks.max_skipped.value_or(max_skipped_);
    hooks_ = std::move(hooks);
    return absl::OkStatus();
  }
  // Several samplers all follow a trial, and so nothing says whose sample is to blame.
  hooks_->name = [first = hooks_->name, next = hooks.name](const SampleRange& range, Step step) {
    return absl::StrCat(first(range, step), " or, of the next sampler, ", next(range, step));
  };
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> BadSamples::Review(const StepInfo& step,
                                                            const protocol::Quorum& quorum) const {
  std::vector<std::string> skips;
  if (step.number != quorum.version.step || !registered()) return skips;
  const auto stop = [&step](absl::StatusCode code, const auto&... why) {
    return Error(code, "the job stops at step ", step.number.value(), ": ", why...);
  };
  if (!quorum.stop.empty()) return stop(kAborted, quorum.stop);
  for (const auto& [sample, reason] : quorum.bad_samples) {
    const std::string name = hooks_->name(sample, step.number);
    const int64_t count = hooks_->skipped() + std::ssize(skips) + 1;
    if (count > max_skipped_) {
      return stop(kBadSample, name, " fails wherever it is tried: ", reason,
                  ". Fix it, or resume with ", "max_skipped_samples, which is ", max_skipped_,
                  ", at ", count, " or more");
    }
    skips.push_back(absl::StrCat("skipped ", name, ": ", reason));
  }
  return skips;
}

int64_t BadSamples::ShareSize(const StepInfo& trial) const {
  return registered() ? hooks_->share_size(*trial.trial, trial.number) : 0;
}

}  // namespace stayline
