#include "backends/host/host_communicator.h"

#include <algorithm>
#include <utility>

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"
#include "group/alone.h"
#include "group/slices.h"

namespace stayline::host {
namespace {

// A rank may send before it has heard from its peers, unless they may want the data cut.
absl::StatusOr<bool> AgreeOnSlices(Mesh& mesh, const Slices& slices) {
  if (!slices.several()) return false;
  RETURN_IF_ERROR(mesh.Agree());
  return slices.Wanted(mesh.descriptors());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> HostCommunicator::Open(Connections connections,
                                                                     Handover* handover) {
  Ledger& ledger = *connections.ledger;
  ASSIGN_OR_RETURN(Channels collectives,
                   OpenChannels(std::move(connections.lanes[kCollectiveLane]), ledger.roster()));
  std::unique_ptr<Courier> courier;
  if (connections.lanes.size() > kMessageLane) {
    ASSIGN_OR_RETURN(courier, Courier::Open(ledger, std::move(connections.lanes[kMessageLane])));
  }
  return std::make_unique<HostCommunicator>(connections.ledger, std::move(collectives),
                                            std::move(courier), handover);
}

HostCommunicator::HostCommunicator(std::shared_ptr<Ledger> ledger, Channels collectives,
                                   std::unique_ptr<Courier> courier, Handover* handover)
    : Communicator(std::move(ledger)),
      handover_(handover),
      mesh_(roster(), std::move(collectives), ChunkBytes(roster().size())),
      on_failure_(this->ledger().failed(), [this] { mesh_.Shutdown(); }),
      courier_(std::move(courier)),
      thread_([this] { RunQueue(); }) {}

HostCommunicator::~HostCommunicator() {
  ledger().Abort("the group was closed");
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyAll();
  thread_.join();
}

Work HostCommunicator::Start(Task&& task) {
  if (task.gpu != nullptr && handover_ == nullptr && roster().size() > 1) {
    absl::StatusOr<std::shared_ptr<Ferry>> ferry = ferries_.For(task, ledger().failed());
    if (!ferry.ok()) ledger().Fail(ferry.status());
    if (!ferry.ok()) return Work(Annotate(ledger().status(), Name(task.operation.kind)));
    task.ferry = *std::move(ferry);
  }
  if (IsPointToPoint(task.operation.kind)) return StartTransfer(std::move(task));
  {
    const MutexLock lock(mutex_);
    const bool for_nccl = ForNccl(task);
    if (for_nccl || !task.operation.blocking || busy_ || !queue_.empty()) {
      queue_.push_back(std::make_shared<Job>(Job{std::move(task)}));
      if (for_nccl) handover_->OnQueued(queue_.back());
      wake_.NotifyAll();
      return queue_.back()->promise.work();
    }
    busy_ = true;
  }
  Ledger::Entry entry;
  const absl::Status result = Run(task, entry);
  Work work(ledger().End(entry, result));
  Yield();
  return work;
}

Work HostCommunicator::StartTransfer(Task&& task) {
  if (courier_ == nullptr) return Work(Error(kUnsupported, "this group carries collectives only"));
  Descriptor descriptor = Descriptor::Of(task.operation, task.operands, 0);
  descriptor.over_nccl = ForNccl(task);
  const auto job = std::make_shared<Job>(Job{std::move(task)});
  job->entry = ledger().Begin(descriptor, job->task.operation);
  courier_->Post(
      {.descriptor = descriptor,
       .bytes = descriptor.over_nccl ? MutableBytes() : MemoryOf(job->task.operands.any()),
       .ferry = job->task.ferry.get(),
       .deadline = job->entry.deadline(),
       .timeout = job->entry.timeout,
       .done = [this, job](const absl::Status& result) {
         if (result.ok() && ForNccl(job->task)) return handover_->OnMatched(job);
         job->Finish(ledger(), result);
       }});
  return job->promise.work();
}

void HostCommunicator::RunQueue() {
  while (const std::shared_ptr<Job> job = TakeNext()) RunAndYield(job);
}

std::shared_ptr<Job> HostCommunicator::TakeNext() {
  const MutexLock lock(mutex_);
  while (queue_.empty() || busy_) {
    if (queue_.empty() && stopping_) return nullptr;
    wake_.Wait(mutex_);
  }
  busy_ = true;
  std::shared_ptr<Job> next = std::move(queue_.front());
  queue_.pop_front();
  return next;
}

void HostCommunicator::RunAndYield(const std::shared_ptr<Job>& job) {
  const absl::Status result = Run(job->task, job->entry);
  if (!result.ok()) ledger().Fail(result);  // Before the next one can find the mesh in disorder.
  const bool for_nccl = ForNccl(job->task);
  const bool goes_on = for_nccl && handover_->OnCompared(result, mesh_.descriptors());
  Yield();
  if (!goes_on) job->Finish(ledger(), result.ok() && for_nccl ? ledger().status() : result);
}

absl::Status HostCommunicator::Run(const Task& task, Ledger::Entry& entry) {
  const Operation& operation = task.operation;
  const Slices slices(task, roster().size(), ForNccl(task));
  Descriptor descriptor = Descriptor::Of(operation, task.operands, sequence_++);
  descriptor.over_nccl = ForNccl(task);
  descriptor.wants_slices = slices.needed();
  entry = ledger().Begin(descriptor, operation);
  RETURN_IF_ERROR(ledger().status());

  mesh_.Begin(descriptor, entry.begun, entry.timeout);
  if (IsExchange(operation.kind)) RETURN_IF_ERROR(CheckCounts(mesh_, operation, task.operands));
  if (descriptor.over_nccl) return mesh_.Flush();
  if (roster().size() == 1 && task.ferry == nullptr) {
    return RunAlone(task, entry.deadline(), ledger().failed());
  }
  ASSIGN_OR_RETURN(const bool cut, AgreeOnSlices(mesh_, slices));
  return slices.Run(cut, entry.deadline(), [&](const Operands& operands) {
    return RunAlgorithm(mesh_, operation, operands);
  });
}

void HostCommunicator::Yield() {
  const MutexLock lock(mutex_);
  busy_ = false;
  if (!queue_.empty()) wake_.NotifyAll();
}

}  // namespace stayline::host
