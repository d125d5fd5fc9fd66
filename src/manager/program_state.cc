#include "manager/program_state.h"

#include <utility>

#include "base/status.h"

namespace stayline {

absl::Status ProgramState::AddSampler(SampleHooks hooks) {
  if (!hooks.share_size || !hooks.name || !hooks.skipped) {
    return Error(kBadArgument, "the sample hooks need share_size, name and skipped");
  }
  if (hooks.max_skipped < 0 && hooks.max_skipped.has_value()) {
    return Error(kBadArgument, "max_skipped_samples is ", *hooks.max_skipped, "; the least is 0");
  }
  if (!sampler_.has_value()) {
    sampler_ = std::move(hooks);
    return absl::OkStatus();
  }
  // Several samplers all follow a trial, and so nothing says whose sample is to blame.
  sampler_->name = [first = sampler_->name, next = hooks.name](const SampleRange& range,
                                                               Step step) {
    return absl::StrCat(first(range, step), " or, of the next sampler, ", next(range, step));
  };
  return absl::OkStatus();
}

std::optional<int64_t> ProgramState::MaxSkippedSamples(int64_t by_default) const {
  if (!sampler_.has_value()) return std::nullopt;
  return sampler_->max_skipped.value_or(by_default);
}

protocol::result::Samples ProgramState::Describe(
    const protocol::action::DescribeSamples& question) const {
  protocol::result::Samples samples = {.skipped = sampler_->skipped()};
  for (const protocol::BadSample& bad : question.bad) {
    samples.names.push_back(sampler_->name(bad.sample, question.step));
  }
  if (question.trial) samples.share_size = sampler_->share_size(*question.trial, question.step);
  return samples;
}

}  // namespace stayline
