// From an Operation, as a user gives it, to what a Communicator starts.

#ifndef STAYLINE_GROUP_TASK_H_
#define STAYLINE_GROUP_TASK_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "device/gpu.h"
#include "device/readiness.h"
#include "group/device_claim.h"
#include "group/shape.h"
#include "group/stager.h"
#include "stayline/work.h"

namespace stayline {

// An operation that has been checked, and is not a batch.
struct Task {
  Operation operation;  // For its options and its keep-alive. The buffers are in `operands`.
  Operands operands = {};
  Gpu* gpu = nullptr;  // Where they are, if not on the host.
  Readiness ready = {};
  std::shared_ptr<Stager> stager = {};  // If set, the only way to their contents.
};

// Checks `operation`, and gives it or each of its members to `start`. With an error, none has been
// started. Without `claim`, GPU buffers are refused.
absl::StatusOr<Work> Dispatch(Operation&& operation, Rank rank, int size, DeviceClaim* claim,
                              absl::FunctionRef<Work(Task&&)> start);

}  // namespace stayline

#endif  // STAYLINE_GROUP_TASK_H_
