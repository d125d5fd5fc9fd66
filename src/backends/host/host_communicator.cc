#include "backends/host/host_communicator.h"

#include <utility>
#include <vector>

#include "absl/strings/str_split.h"

#include "backends/host/algorithms.h"
#include "base/log.h"
#include "base/status.h"
#include "device/memory.h"
#include "group/alone.h"

namespace stayline::host {

HostCommunicator::HostCommunicator(Roster roster, Lane collectives,
                                   std::optional<Messaging> messaging,
                                   const ConfigureOptions& options)
    : roster_(std::move(roster)),
      timeout_(options.timeout),
      expect_losses_(options.expect_losses),
      mesh_(roster_, std::move(collectives.channels), collectives.chunk_bytes),
      thread_([this] { RunQueue(); }) {
  if (!messaging.has_value()) return;
  courier_.emplace(
      roster_, std::move(messaging->lane.channels), std::move(messaging->doorbell),
      [this](Transfer& transfer, const absl::Status& result) {
        transfer.keep_alive.reset();
        transfer.promise.Complete(Conclude(transfer.descriptor, transfer.record, result));
      });
}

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
  absl::Status mistake = Validate(operation, rank(), size());
  return mistake.ok() ? Start(std::move(operation)) : Work(std::move(mistake));
}

Work HostCommunicator::Start(Operation operation) {
  if (operation.kind == OpKind::kBatch) return StartBatch(std::move(operation));
  if (IsPointToPoint(operation.kind)) return StartTransfer(std::move(operation));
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

Work HostCommunicator::StartBatch(Operation batch) {
  std::vector<Work> works;
  for (Operation& member : batch.batch) {
    member.blocking = false;  // It may depend on one that comes after it.
    if (!member.timeout.has_value()) member.timeout = batch.timeout;
    member.keep_alive = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
        std::move(member.keep_alive), batch.keep_alive);
  }
  batch.keep_alive.reset();
  for (Operation& member : batch.batch) works.push_back(Start(std::move(member)));
  return All(works);
}

Work HostCommunicator::StartTransfer(Operation operation) {
  if (!courier_.has_value()) {
    return Work(Error(kUnsupported, "this group carries collectives only"));
  }
  const absl::Time now = SteadyNow();
  const absl::Duration timeout = operation.timeout.value_or(timeout_);
  const Descriptor descriptor = Descriptor::Of(operation, Operands(operation, rank(), size()), 0);
  const Promise promise;
  courier_->Post(
      {.descriptor = descriptor,
       .bytes = MemoryOf(operation.kind == OpKind::kSend ? operation.input : operation.output),
       .deadline = now + timeout,
       .timeout = timeout,
       .record = recorder_.Begin(descriptor, now),
       .keep_alive = std::move(operation.keep_alive),
       .promise = promise});
  return promise.work();
}

void HostCommunicator::Abort(const std::string& reason) {
  Fail(Error(kAborted, "aborted: ", reason));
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
  const Operands operands(operation, rank(), size());
  const Descriptor descriptor = Descriptor::Of(operation, operands, sequence_++);
  const absl::Time now = SteadyNow();
  const uint64_t record = recorder_.Begin(descriptor, now);
  absl::Status result = status();
  if (result.ok()) {
    mesh_.Begin(descriptor, now, operation.timeout.value_or(timeout_));
    result = Run(operation, operands);
  }
  result = Conclude(descriptor, record, result);

  const MutexLock lock(mutex_);
  busy_ = false;
  if (!queue_.empty()) wake_.NotifyAll();
  return result;
}

absl::Status HostCommunicator::Run(const Operation& operation, const Operands& operands) {
  if (size() == 1) return RunAlone(operation);
  switch (operation.kind) {
    case OpKind::kAllReduce:
      return AllReduce(mesh_, operands);
    case OpKind::kReduce:
      return Reduce(mesh_, operands, operation.root);
    case OpKind::kReduceScatter:
      return ReduceScatter(mesh_, operands);
    case OpKind::kBroadcast:
      return Broadcast(mesh_, operands, operation.root);
    case OpKind::kAllGather:
      return AllGather(mesh_, operands);
    case OpKind::kGather:
      return Gather(mesh_, operands, operation.root);
    case OpKind::kScatter:
      return Scatter(mesh_, operands, operation.root);
    case OpKind::kAllToAll:
      return AllToAll(mesh_, operands);
    default:
      return mesh_.Flush();  // The exchange of descriptors is a barrier.
  }
}

absl::Status HostCommunicator::Conclude(const Descriptor& descriptor, uint64_t record,
                                        const absl::Status& result) {
  const bool first_failure = !result.ok() && Fail(result);
  // Whatever went wrong first is the cause of all that follows; except that a peer which has found
  // the same disagreement may have closed the courier's channel a moment earlier.
  absl::Status cause = result.ok() || result.code() == kRanksDisagree ? result : status();
  recorder_.End(record, cause);
  if (cause.ok()) return cause;
  if (first_failure && !(expect_losses_ && cause.code() == kPeerLost)) {
    LogWarning("the last operations of ", roster_.Describe(rank()), " in ", roster_.id(), ":");
    for (const auto line : absl::StrSplit(FlightRecord(), '\n', absl::SkipEmpty())) {
      LogWarning("  ", line);
    }
  }
  return Annotate(cause, descriptor.ToString(), " in ", roster_.id());
}

bool HostCommunicator::Fail(const absl::Status& error) {
  const MutexLock lock(mutex_);
  if (!error_.ok()) return false;
  error_ = error;
  mesh_.Shutdown();
  if (courier_.has_value()) courier_->Shutdown();
  return true;
}

}  // namespace stayline::host
