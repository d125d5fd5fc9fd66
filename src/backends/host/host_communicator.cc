#include "backends/host/host_communicator.h"

#include <algorithm>
#include <utility>

#include "backends/host/algorithms.h"
#include "base/clock.h"
#include "base/status.h"
#include "device/memory.h"
#include "group/alone.h"
#include "group/slices.h"

namespace stayline::host {
namespace {

// In a tree, news passes through ranks that are between operations. So after this long without one,
// the communicator's thread listens. Any sooner, and it would be in the way of the next.
constexpr absl::Duration kIdleBeforeListening = absl::Milliseconds(50);

// A rank may send before it has heard from its peers, unless they may want the data cut.
absl::StatusOr<bool> AgreeOnSlices(Context& context, const Slices& slices) {
  if (!slices.several()) return false;
  RETURN_IF_ERROR(context.Agree());
  return slices.Wanted(context.descriptors());
}

}  // namespace

absl::StatusOr<std::unique_ptr<HostCommunicator>> HostCommunicator::Open(
    Connections connections, GpuDelegate* gpu_delegate) {
  auto communicator = std::make_unique<HostCommunicator>(connections, gpu_delegate);
  const absl::Status joined = communicator->AwaitAllRanks(connections.configuration);
  if (!joined.ok()) communicator->comm_state().Fail(joined);
  RETURN_IF_ERROR(joined);
  return communicator;
}

HostCommunicator::HostCommunicator(Connections& connections, GpuDelegate* gpu_delegate)
    : Communicator(connections.configuration.comm_state),
      gpu_delegate_(gpu_delegate),
      context_(roster(), connections.configuration.topology,
               std::move(connections.lanes[kCollectiveLane])),
      p2p_(connections.lanes[kMessageLane] == nullptr
               ? nullptr
               : std::make_unique<P2pEngine>(comm_state(),
                                             std::move(connections.lanes[kMessageLane]))),
      on_failure_(comm_state().failed(), [this] { OnFailure(); }) {}

HostCommunicator::~HostCommunicator() {
  comm_state().Abort("the group was closed");
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyAll();
  if (thread_.joinable()) thread_.join();
}

absl::Status HostCommunicator::AwaitAllRanks(const Configuration& configuration) {
  Mesh& mesh = context_.mesh();
  const std::stop_callback on_cancel(configuration.cancel, [&mesh] { mesh.Shutdown(); });
  const absl::Duration timeout = comm_state().timeout();
  const absl::Time begun = std::min(configuration.deadline - timeout, SteadyNow());
  context_.Begin({.sequence = -1}, begun, timeout);
  RETURN_IF_ERROR(context_.Agree());
  RETURN_IF_ERROR(mesh.Flush());
  for (const Rank rank : context_.topology().neighbors) neighbors_[rank] = mesh.socket(rank);
  thread_ = std::thread([this] { RunQueue(); });
  Yield();
  return absl::OkStatus();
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
      if (listening_) context_.mesh().Wake();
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
       .sender = pending->task.operation.sender,
       .deadline = pending->entry.deadline(),
       .timeout = pending->entry.timeout,
       .done = [this, pending](const absl::Status& result) {
         if (result.ok() && ForNccl(pending->task)) return gpu_delegate_->OnMatched(pending);
         pending->Finish(comm_state(), result);
       }});
  return pending->promise.work();
}

void HostCommunicator::RunQueue() {
  for (std::shared_ptr<AsyncTask> pending; TakeMesh(pending); pending.reset()) {
    pending != nullptr ? RunAndYield(pending) : ListenAndYield();
  }
}

bool HostCommunicator::TakeMesh(std::shared_ptr<AsyncTask>& next) {
  const MutexLock lock(mutex_);
  for (bool idle = false; busy_ || (queue_.empty() && !idle);) {
    if (queue_.empty() && stopping_) return false;
    const bool listens = !context_.topology().flat && !closing_;
    const int64_t before = yields_;
    const absl::Time until = listens ? SteadyNow() + kIdleBeforeListening : absl::InfiniteFuture();
    wake_.Wait(mutex_, until);
    idle = yields_ == before && !closing_ && SteadyNow() >= until;
  }
  busy_ = true;
  listening_ = queue_.empty();
  if (listening_) return true;
  next = std::move(queue_.front());
  queue_.pop_front();
  return true;
}

// A neighbour that is gone may only have finished, so the group does not fail before its next
// collective. But that cannot succeed, and ranks that have begun it are to hear so now.
void HostCommunicator::ListenAndYield() {
  for (bool listening = true; listening;) {
    const bool whole = context_.Listen().ok();
    const MutexLock lock(mutex_);
    closing_ |= !whole;
    listening = listening_ = whole && queue_.empty();
  }
  Yield();
}

void HostCommunicator::RunAndYield(const std::shared_ptr<AsyncTask>& pending) {
  const absl::Status result = Run(pending->task, pending->entry);
  if (!result.ok())
    comm_state().Fail(result);  // Before the next one can find the mesh in disorder.
  const bool for_nccl = ForNccl(pending->task);
  const bool goes_on = for_nccl && gpu_delegate_->OnCompared(result, context_.descriptors());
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

  context_.Begin(descriptor, entry.begun, entry.timeout);
  uint64_t total_bytes = 0;
  if (IsExchange(operation.kind)) {
    ASSIGN_OR_RETURN(total_bytes, CheckCounts(context_, operation, task.operands));
  }
  if (descriptor.over_nccl) {
    RETURN_IF_ERROR(context_.Agree());
    return context_.mesh().Flush();
  }
  if (roster().size() == 1 && task.stager == nullptr) {
    return RunAlone(task, entry.deadline(), comm_state().failed());
  }
  ASSIGN_OR_RETURN(const bool cut, AgreeOnSlices(context_, slices));
  return slices.Run(cut, entry.deadline(), [&](const Operands& operands) {
    return RunAlgorithm(context_, operation, operands, total_bytes);
  });
}

void HostCommunicator::Yield() {
  const MutexLock lock(mutex_);
  busy_ = false;
  ++yields_;
  if (closing_) context_.mesh().Close();
  if (!queue_.empty()) wake_.NotifyAll();
}

void HostCommunicator::OnFailure() {
  const MutexLock lock(mutex_);
  closing_ = true;
  busy_ ? context_.mesh().Shutdown() : context_.mesh().Close();
}

}  // namespace stayline::host
