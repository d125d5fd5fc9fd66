#include "group/communicator.h"

#include "base/status.h"

namespace stayline {

Work Communicator::Submit(Operation&& operation, DeviceClaim* claim) {
  absl::StatusOr<Work> work =
      Dispatch(std::move(operation), roster().rank(), roster().size(), claim,
               [this](Task&& task) { return Start(std::move(task)); });
  if (work.ok()) return *std::move(work);
  if (!IsMisuse(work.status())) comm_state().Fail(work.status());
  return Work(work.status());
}

void AsyncTask::Finish(CommunicatorState& comm_state, const absl::Status& result) {
  const absl::Status outcome = comm_state.End(entry, result);
  if (!outcome.ok()) task.ready.Abandon();
  task = {};
  promise.Complete(outcome);
}

}  // namespace stayline
