#include "stayline/metrics.h"

#include <array>
#include <utility>

#include "base/status.h"
#include "stayline/process_group_dummy.h"

namespace stayline {

Metrics::Metrics(std::shared_ptr<ProcessGroup> group)
    : group_(group != nullptr ? std::move(group) : ProcessGroupDummy::Create()) {}

absl::StatusOr<double> Metrics::WeightedMean(double mean, int64_t samples) const {
  if (samples < 0) return Error(kBadArgument, "a mean cannot be over ", samples, " samples");
  const auto count = static_cast<double>(samples);
  std::array sums = {samples > 0 ? mean * count : 0, count};
  RETURN_IF_ERROR(Run(Operation::AllReduce(Buffer::Of(sums))));
  return sums[0] / sums[1];
}

absl::Status Metrics::Run(Operation operation) const {
  RETURN_IF_ERROR(group_->Run(std::move(operation)));
  return group_->status();
}

}  // namespace stayline
