// The result of an operation that may still be running.

#ifndef STAYLINE_WORK_H_
#define STAYLINE_WORK_H_

#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace stayline {

// Copies refer to the same operation, and dropping them does not cancel it. Thread-safe.
class Work {
 public:
  // A Work that is already done.
  explicit Work(absl::Status result = absl::OkStatus()) : result_(std::move(result)) {}

  bool done() const;

  // Returns the operation's result. The operation's own timeout bounds the wait.
  absl::Status Wait() const;

  // The same, but gives up with kDeadline. The operation then goes on and still uses its buffers;
  // ProcessGroup::Abort ends it.
  absl::Status WaitFor(absl::Duration timeout) const;
  absl::Status WaitUntil(absl::Time deadline) const { return WaitFor(deadline - absl::Now()); }

  // Makes what is queued on the cudaStream_t `stream` from now on come after the operation. For GPU
  // buffers on NCCL this blocks only until the operation has been launched, so OK does not mean
  // that it will succeed: Wait has the last word, or the Commit of a step that is open at this
  // call, whichever group the operation is of. For any other operation it is Wait.
  absl::Status WaitOnStream(void* stream) const;

  // Calls `callback` once with the result: here and now if the Work is done, otherwise on the
  // thread that completes it, and never inside Abort. A callback holds up later operations, so it
  // must not wait for one, nor configure or destroy the group. Neither may what it captures, or a
  // keep-alive, be the group's last owner.
  void OnDone(std::function<void(const absl::Status&)> callback) const;

 private:
  friend class Promise;
  struct State;

  explicit Work(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;  // Null if `result_` is all there is to know.
  absl::Status result_;
};

}  // namespace stayline

#endif  // STAYLINE_WORK_H_
