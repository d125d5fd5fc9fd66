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
                                                                     GpuDelegate* gpu_delegate) {
  CommunicatorState& comm_state = *connections.comm_state;
  ASSIGN_OR_RETURN(Channels collectives, OpenChannels(std::move(connections.lanes[kCollectiveLane]),
                                                      comm_state.roster()));
  std::unique_ptr<P2pEngine> p2p;
  if (connections.lanes.size() > kMessageLane) {
    ASSIGN_OR_RETURN(p2p, P2pEngine::Open(comm_state, std::move(connections.lanes[kMessageLane])));
  }
  return std::make_unique<HostCommunicator>(connections.comm_state, std::move(collectives),
                                            std::move(p2p), gpu_delegate);
}

HostCommunicator::HostCommunicator(std::shared_ptr<CommunicatorState> comm_state,
                                   Channels collectives, std::unique_ptr<P2pEngine> p2p,
                                   GpuDelegate* gpu_delegate)
    : Communicator(std::move(comm_state)),
      gpu_delegate_(gpu_delegate),
      mesh_(roster(), std::move(collectives), ChunkBytes(roster().size())),
      on_failure_(this->comm_state().failed(), [this] { mesh_.Shutdown(); }),
      p2p_(std::move(p2p)),
      thread_([this] { RunQueue(); }) {}

HostCommunicator::~HostCommunicator() {
  comm_state().Abort("the group was closed");
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyAll();
  thread_.join();
}

Work HostCommunicator::Start(Task&& task) {
  if (task.gpu != nullptr && gpu_delegate_ == nullptr && roster().size() > 1) {
    absl::StatusOr<std::shared_ptr<Stager>> stager = stagers_.For(task, comm_state().failed());
    if (!stager.ok()) comm_state().Fail(stager.status());
    if (!stager.ok()) return Work(Annotate(comm_state().status(), Name(task.operation.kind)));
    task.stager = *std::move(stager);
  }
  if (IsPointToPoint(task.operation.kind)) return StartTransfer(std::move(task));
  {
    const MutexLock lock(mutex_);
    const bool for_nccl = ForNccl(task);
    if (for_nccl || !task.operation.blocking || busy_ || !queue_.empty()) {
      queue_.push_back(std::make_shared<AsyncTask>(AsyncTask{std::move(task)}));
      if (for_nccl) gpu_delegate_->OnQueued(queue_.back());
      wake_.NotifyAll();
      return queue_.back()->promise.work();
    }
    busy_ = true;
  }
  CommunicatorState::Entry entry;
  const absl::Status result = Run(task, entry);
  Work work(comm_state().End(entry, result));
  Yield();
  return work;
}

Work HostCommunicator::StartTransfer(Task&& task) {
  if (p2p_ == nullptr) return Work(Error(kUnsupported, "this group carries collectives only"));
  Descriptor descriptor = Descriptor::Of(task.operation, task.operands, 0);
  descriptor.over_nccl = ForNccl(task);
  const auto pending = std::make_shared<AsyncTask>(AsyncTask{std::move(task)});
  pending->entry = comm_state().Begin(descriptor, pending->task.operation);
  p2p_->Post(
      {.descriptor = descriptor,
       .bytes = descriptor.over_nccl ? MutableBytes() : MemoryOf(pending->task.operands.any()),
       .stager = pending->task.stager.get(),
       .deadline = pending->entry.deadline(),
       .timeout = pending->entry.timeout,
       .done = [this, pending](const absl::Status& result) {
         if (result.ok() && ForNccl(pending->task)) return gpu_delegate_->OnMatched(pending);
         pending->Finish(comm_state(), result);
       }});
  return pending->promise.work();
}

void HostCommunicator::RunQueue() {
  while (const std::shared_ptr<AsyncTask> pending = TakeNext()) RunAndYield(pending);
}

std::shared_ptr<AsyncTask> HostCommunicator::TakeNext() {
  const MutexLock lock(mutex_);
  while (queue_.empty() || busy_) {
    if (queue_.empty() && stopping_) return nullptr;
    wake_.Wait(mutex_);
  }
  busy_ = true;
  std::shared_ptr<AsyncTask> next = std::move(queue_.front());
  queue_.pop_front();
  return next;
}

void HostCommunicator::RunAndYield(const std::shared_ptr<AsyncTask>& pending) {
  const absl::Status result = Run(pending->task, pending->entry);
  if (!result.ok())
    comm_state().Fail(result);  // Before the next one can find the mesh in disorder.
  const bool for_nccl = ForNccl(pending->task);
  const bool goes_on = for_nccl && gpu_delegate_->OnCompared(result, mesh_.descriptors());
  Yield();
  if (!goes_on)
    pending->Finish(comm_state(), result.ok() && for_nccl ? comm_state().status() : result);
}

absl::Status HostCommunicator::Run(const Task& task, CommunicatorState::Entry& entry) {
  const Operation& operation = task.operation;
  const Slices slices(task, roster().size(), ForNccl(task));
  Descriptor descriptor = Descriptor::Of(operation, task.operands, sequence_++);
  descriptor.over_nccl = ForNccl(task);
  descriptor.wants_slices = slices.needed();
  entry = comm_state().Begin(descriptor, operation);
  RETURN_IF_ERROR(comm_state().status());

  mesh_.Begin(descriptor, entry.begun, entry.timeout);
  if (IsExchange(operation.kind)) RETURN_IF_ERROR(CheckCounts(mesh_, operation, task.operands));
  if (descriptor.over_nccl) return mesh_.Flush();
  if (roster().size() == 1 && task.stager == nullptr) {
    return RunAlone(task, entry.deadline(), comm_state().failed());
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
