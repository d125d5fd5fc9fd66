// What a backend implements.

#ifndef STAYLINE_GROUP_COMMUNICATOR_H_
#define STAYLINE_GROUP_COMMUNICATOR_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"

#include "group/communicator_state.h"
#include "group/promise.h"
#include "group/task.h"

namespace stayline {

// One fixed membership. It never recovers from an error; it is replaced. Thread-safe.
class Communicator {
 public:
  explicit Communicator(std::shared_ptr<CommunicatorState> comm_state)
      : comm_state_(std::move(comm_state)) {}
  // Aborts, and returns when all Works are done.
  virtual ~Communicator() = default;

  CommunicatorState& comm_state() const { return *comm_state_; }
  const Roster& roster() const { return comm_state_->roster(); }

  // As ProcessGroup::Submit. Without `claim`, GPU buffers are refused.
  Work Submit(Operation&& operation, DeviceClaim* claim = nullptr);

  virtual Work Start(Task&& task) = 0;

 private:
  const std::shared_ptr<CommunicatorState> comm_state_;
};

// A task that ends on another thread than the one that started it.
struct AsyncTask {
  Task task;
  Promise promise = {};
  CommunicatorState::Entry entry = {};

  // Lets go of the buffers, and completes the Work. With no lock held.
  void Finish(CommunicatorState& comm_state, const absl::Status& result);
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_COMMUNICATOR_H_
