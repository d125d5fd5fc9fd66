#include "group/task.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "device/memory.h"
#include "group/promise.h"

namespace stayline {
namespace {

absl::Status Prepare(Task& task, Rank rank, int size, DeviceClaim* claim) {
  RETURN_IF_ERROR(Validate(task.operation, rank, size, task.operands));
  if (!OnGpu(task.operands.any())) return absl::OkStatus();
  if (claim == nullptr) return Error(kUnsupported, "this group carries host memory only");
  for (const Buffers* side : {&task.operands.inputs, &task.operands.outputs}) {
    for (const Buffer& buffer : *side) {
      ASSIGN_OR_RETURN(task.gpu,
                       claim->Take(buffer.device.index, buffer.count > 0 ? buffer.data : nullptr));
      RETURN_IF_ERROR(task.ready.Add(*task.gpu, buffer));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Task>> PrepareMembers(Operation batch, Rank rank, int size,
                                                 DeviceClaim* claim) {
  std::vector<Task> tasks;
  for (Operation& member : batch.batch) {
    if (member.kind == OpKind::kBatch) return Error(kBadArgument, "batches do not nest");
    member.blocking = false;  // It may depend on one that comes after it.
    if (!member.timeout.has_value()) member.timeout = batch.timeout;
    member.stream_ordered &= batch.stream_ordered || batch.keep_alive == nullptr;
    member.keep_alive = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
        std::move(member.keep_alive), batch.keep_alive);
    Task& task = tasks.emplace_back(Task{std::move(member)});
    RETURN_IF_ERROR(Annotate(Prepare(task, rank, size, claim), Name(task.operation.kind)));
  }
  return tasks;
}

}  // namespace

absl::StatusOr<Work> Dispatch(Operation&& operation, Rank rank, int size, DeviceClaim* claim,
                              absl::FunctionRef<Work(Task&&)> start) {
  const OpKind kind = operation.kind;
  Task task = {std::move(operation)};
  RETURN_IF_ERROR(Annotate(Prepare(task, rank, size, claim), Name(kind)));
  if (kind != OpKind::kBatch) return start(std::move(task));

  absl::StatusOr<std::vector<Task>> members =
      PrepareMembers(std::move(task.operation), rank, size, claim);
  RETURN_IF_ERROR(Annotate(members.status(), Name(kind)));
  std::vector<Work> works;
  for (Task& member : *members) works.push_back(start(std::move(member)));
  return All(works);
}

}  // namespace stayline
