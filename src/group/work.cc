#include "stayline/work.h"

#include <atomic>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "base/status.h"
#include "base/subscription.h"
#include "group/promise.h"

namespace stayline {

struct Work::State {
  Mutex mutex;
  CondVar completed;
  std::optional<absl::Status> result ABSL_GUARDED_BY(mutex);
  std::vector<std::function<void(const absl::Status&)>> callbacks ABSL_GUARDED_BY(mutex);
  std::function<absl::Status(void*)> order ABSL_GUARDED_BY(mutex);
  bool callbacks_done ABSL_GUARDED_BY(mutex) = false;
  std::atomic<bool> voted_on = false;
};

bool Work::done() const {
  if (state_ == nullptr) return true;
  const MutexLock lock(state_->mutex);
  return state_->result.has_value();
}

absl::Status Work::Wait() const { return WaitFor(absl::InfiniteDuration()); }

absl::Status Work::WaitFor(absl::Duration timeout) const {
  if (state_ == nullptr) return result_;
  const absl::Time deadline = SteadyNow() + timeout;
  const MutexLock lock(state_->mutex);
  while (!state_->result.has_value()) {
    if (!state_->completed.Wait(state_->mutex, deadline)) {
      return Error(kDeadline, "the operation is still running after a wait of ",
                   absl::FormatDuration(timeout));
    }
  }
  return *state_->result;
}

absl::Status Work::WaitOnStream(void* stream) const {
  RETURN_IF_ERROR(Promise::Order(*this, stream));
  if (done()) return Wait();
  if (!state_->voted_on) Subscription<StreamWait>::Announce({*this});
  return absl::OkStatus();
}

void Work::OnDone(std::function<void(const absl::Status&)> callback) const {
  if (state_ != nullptr) {
    const MutexLock lock(state_->mutex);
    if (!state_->result.has_value()) {
      state_->callbacks.push_back(std::move(callback));
      return;
    }
  }
  callback(Wait());
}

Promise::Promise() : state_(std::make_shared<Work::State>()) {}

void Promise::Complete(const absl::Status& result) const {
  std::vector<std::function<void(const absl::Status&)>> callbacks;
  {
    std::function<absl::Status(void*)> order;  // Destroyed after the lock is released.
    const MutexLock lock(state_->mutex);
    order.swap(state_->order);
    state_->result = result;
    callbacks.swap(state_->callbacks);
    state_->callbacks_done = callbacks.empty();
  }
  state_->completed.NotifyAll();
  if (callbacks.empty()) return;
  for (const auto& callback : callbacks) callback(result);
  const MutexLock lock(state_->mutex);
  state_->callbacks_done = true;
  state_->completed.NotifyAll();
}

void Promise::Launch(std::function<absl::Status(void* stream)> order) const {
  const MutexLock lock(state_->mutex);
  if (!state_->result.has_value()) state_->order = std::move(order);
  state_->completed.NotifyAll();
}

absl::Status Promise::Order(const Work& work, void* stream) {
  Work::State* const state = work.state_.get();
  if (state == nullptr) return work.result_;
  std::function<absl::Status(void*)> order;
  {
    const MutexLock lock(state->mutex);
    while (!state->result.has_value() && state->order == nullptr)
      state->completed.Wait(state->mutex);
    if (state->result.has_value()) return *state->result;
    order = state->order;
  }
  return order(stream);
}

void Promise::MarkVotedOn(const Work& work) {
  if (work.state_ != nullptr) work.state_->voted_on = true;
}

absl::Status Promise::WaitWithCallbacks(const Work& work) {
  if (Work::State* state = work.state_.get()) {
    const MutexLock lock(state->mutex);
    while (!state->callbacks_done) state->completed.Wait(state->mutex);
  }
  return work.Wait();
}

Work All(const std::vector<Work>& works) {
  struct Join {
    std::vector<Work> works;
    std::atomic<size_t> pending;
    Promise promise;
  };
  if (works.empty()) return Work();
  const auto join = std::make_shared<Join>(works, works.size());
  join->promise.Launch([works](void* stream) {
    absl::Status result;
    for (const Work& work : works) result.Update(Promise::Order(work, stream));
    return result;
  });
  for (const Work& work : works) {
    work.OnDone([join](const absl::Status&) {
      if (--join->pending > 0) return;
      absl::Status result;
      for (const Work& done : join->works) result.Update(done.Wait());
      join->promise.Complete(result);
    });
  }
  return join->promise.work();
}

Work Map(const Work& work, absl::Status (*change)(const absl::Status&)) {
  if (work.done()) return Work(change(work.Wait()));
  const Promise promise;
  promise.Launch([work, change](void* stream) { return change(Promise::Order(work, stream)); });
  work.OnDone([promise, change](const absl::Status& result) { promise.Complete(change(result)); });
  return promise.work();
}

}  // namespace stayline
