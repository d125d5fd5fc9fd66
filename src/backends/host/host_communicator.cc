#include "backends/host/host_communicator.h"

#include <utility>

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "group/alone.h"
#include "group/shape.h"

namespace stayline::host {

HostCommunicator::HostCommunicator(Roster roster, Connections connections, absl::Duration timeout)
    : timeout_(timeout),
      mesh_(std::move(roster), std::move(connections)),
      thread_([this] { RunQueue(); }) {}

HostCommunicator::~HostCommunicator() {
  HostCommunicator::Abort("the group was closed");
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyAll();
  thread_.join();
}

Work HostCommunicator::Submit(Operation operation) {
  if (absl::Status status = Validate(operation, rank(), size()); !status.ok()) {
    return Work(std::move(status));
  }
  {
    const MutexLock lock(mutex_);
    if (!operation.blocking || busy_ || !queue_.empty()) {
      queue_.push_back({.operation = std::move(operation)});
      wake_.NotifyAll();
      return queue_.back().promise.work();
    }
    busy_ = true;
  }
  return Work(RunAndYield(operation));
}

void HostCommunicator::Abort(const std::string& reason) {
  Fail(Error(kAborted, "aborted: ", reason)).IgnoreError();
}

absl::Status HostCommunicator::status() const {
  const MutexLock lock(mutex_);
  return error_;
}

void HostCommunicator::RunQueue() {
  while (std::optional<Queued> next = TakeNext()) {
    const absl::Status result = RunAndYield(next->operation);
    next->operation.keep_alive.reset();
    next->promise.Complete(result);
  }
}

std::optional<HostCommunicator::Queued> HostCommunicator::TakeNext() {
  const MutexLock lock(mutex_);
  while (queue_.empty() || busy_) {
    if (queue_.empty() && stopping_) return std::nullopt;
    wake_.Wait(mutex_);
  }
  busy_ = true;
  Queued next = std::move(queue_.front());
  queue_.pop_front();
  return next;
}

absl::Status HostCommunicator::RunAndYield(const Operation& operation) {
  absl::Status result = status();
  if (result.ok()) result = Run(operation);
  if (!result.ok()) {
    result =
        Annotate(Fail(result), Name(operation.kind), " #", sequence_, " of ", mesh_.roster().id());
  }
  ++sequence_;
  const MutexLock lock(mutex_);
  busy_ = false;
  if (!queue_.empty()) wake_.NotifyAll();
  return result;
}

absl::Status HostCommunicator::Run(const Operation& operation) {
  if (size() == 1) return RunAlone(operation);
  mesh_.Begin(Descriptor::Of(operation, sequence_, size()), operation.timeout.value_or(timeout_));
  switch (operation.kind) {
    case OpKind::kBarrier:
      break;  // The exchange of descriptors is one.
    case OpKind::kAllReduce:
      return AllReduce(mesh_, operation);
    case OpKind::kBroadcast:
      return Broadcast(mesh_, operation);
    case OpKind::kAllGather:
      return AllGather(mesh_, operation);
  }
  return mesh_.Flush();
}

absl::Status HostCommunicator::Fail(const absl::Status& error) {
  const MutexLock lock(mutex_);
  if (error_.ok()) {
    error_ = error;
    mesh_.Shutdown();
  }
  return error_;
}

}  // namespace stayline::host
