#include "protocol/bad_samples.h"

#include "base/status.h"

namespace stayline::protocol {

absl::StatusOr<std::vector<std::string>> ReviewBadSamples(const Quorum& quorum,
                                                          const result::Samples& samples,
                                                          int64_t max_skipped) {
  const auto stop = [&quorum](absl::StatusCode code, const auto&... why) {
    return Error(code, "the job stops at step ", quorum.version.step.value(), ": ", why...);
  };
  if (!quorum.stop.empty()) return stop(kAborted, quorum.stop);
  std::vector<std::string> skips;
  for (const BadSample& bad : quorum.bad_samples) {
    const std::string& name = samples.names.at(skips.size());
    const int64_t count = samples.skipped + std::ssize(skips) + 1;
    if (count > max_skipped) {
      return stop(kBadSample, name, " fails wherever it is tried: ", bad.reason,
                  ". Fix it, or resume with max_skipped_samples, which is ", max_skipped, ", at ",
                  count, " or more");
    }
    skips.push_back(absl::StrCat("skipped ", name, ": ", bad.reason));
  }
  return skips;
}

}  // namespace stayline::protocol
