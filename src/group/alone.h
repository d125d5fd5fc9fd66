// What operations do in a group of one.

#ifndef STAYLINE_GROUP_ALONE_H_
#define STAYLINE_GROUP_ALONE_H_

#include <stop_token>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "group/task.h"

namespace stayline {

// All of ProcessGroup::Submit, for a group that has no communicator.
absl::Status SubmitAlone(Operation&& operation, DeviceClaim& claim);

// Returns when it is over. `task` has no stager.
absl::Status RunAlone(const Task& task, absl::Time deadline, const std::stop_token& stop);

// The same for operands on the host; and on a GPU, where it is only queued on `stream`.
void ComputeAlone(const Operation& operation, const Operands& operands);
absl::Status LaunchAlone(const Operation& operation, const Operands& operands, Gpu& gpu,
                         void* stream);

}  // namespace stayline

#endif  // STAYLINE_GROUP_ALONE_H_
