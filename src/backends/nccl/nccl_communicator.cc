// Every operation goes to the host communicator first. That runs those on host buffers; for the
// rest it only checks that the ranks agree, and hands them over to an Engine.
//
// One engine has all collectives. Messages must not need the other ranks to set NCCL up, so each
// direction between two ranks has its own, from its first message on. NCCL has no tags: messages
// are matched on the host. A Sequencer then puts the launches of all engines into one order.

#include "backends/nccl/nccl_communicator.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "backends/host/host_communicator.h"
#include "backends/nccl/engine.h"
#include "base/status.h"

namespace stayline::nccl {
namespace {

// The bits of Topic::kTraits.
constexpr uint64_t kLacksGpu = 1;
constexpr uint64_t kStaged = 2;

// No message can be put before a collective that has been launched. So after a message, this many
// collectives wait until all ranks have come.
constexpr int kCollectivesAfterAMessage = 64;

class NcclCommunicator final : public Communicator, host::GpuDelegate {
 public:
  NcclCommunicator(host::Connections& connections, const Library& nccl, Predecessors& predecessors)
      : Communicator(connections.configuration.comm_state),
        signals_(comm_state(), std::move(connections.lanes[host::kSignalLane])),
        context_{.comm_state = comm_state(),
                 .signals = signals_,
                 .nccl = nccl,
                 .predecessors = predecessors,
                 .sequencer = sequencer_,
                 .neighbors = Neighbors::Of(connections.configuration.topology)} {}

  ~NcclCommunicator() override {
    comm_state().Abort("the group was closed");
    host_.reset();
    std::vector<Engine*> engines;
    {
      const MutexLock lock(mutex_);
      for (const auto& [staging_slot, engine] : engines_) engines.push_back(engine.get());
    }
    for (Engine* engine : engines) engine->Join();
  }

  absl::Status Connect(host::Connections connections, Gpu* gpu, bool staged) {
    const absl::Time deadline = connections.configuration.deadline;
    const std::stop_callback on_cancel(connections.configuration.cancel,
                                       [this] { comm_state().Abort("cancelled"); });
    ASSIGN_OR_RETURN(host_, host::HostCommunicator::Open(std::move(connections), this));
    uint64_t traits = (gpu == nullptr ? kLacksGpu : 0) | (staged ? kStaged : 0);
    Signals::Round round(signals_, context_.neighbors, {Topic::kTraits}, traits);
    ASSIGN_OR_RETURN(const std::vector<uint64_t> all, round.Finish(deadline, "finish connecting"));
    for (const uint64_t theirs : all) traits |= theirs;
    // A stager may need a collective cut into slices, which the others would not know in time.
    context_.predicts = (traits & kStaged) == 0;
    if (gpu == nullptr || (traits & kLacksGpu) != 0) return absl::OkStatus();
    Engine* engine = nullptr;
    {
      const MutexLock lock(mutex_);
      engine = collectives_ = &EngineFor(Operation::Barrier(), *gpu);
    }
    return engine->Connect(deadline);
  }

  Work Start(Task&& task) override {
    const OpKind kind = task.operation.kind;
    if (task.gpu != nullptr && IsPointToPoint(kind)) {
      const MutexLock lock(mutex_);
      collectives_to_hold_ = kCollectivesAfterAMessage;
    }
    Work work = host_->Start(std::move(task));
    if (kind != OpKind::kBarrier) return work;
    Work before;
    {
      const MutexLock lock(mutex_);
      before = last_gpu_collective_;
    }
    // Other operations on the host may overtake those on the GPU, but not a barrier.
    return before.done() ? work : All({work, before});
  }

 private:
  void OnQueued(const std::shared_ptr<AsyncTask>& pending) override {
    Gpu& gpu = *pending->task.gpu;
    const MutexLock lock(mutex_);
    last_gpu_collective_ = pending->promise.work();
    if (!comm_state().status().ok()) return;
    collectives_ = &EngineFor(pending->task.operation, gpu);
    collectives_->Enqueue(
        {.pending = pending,
         .turn = roster().size() > 1 ? std::make_shared<LaunchTurn>(gpu) : nullptr,
         .may_go_early = collectives_to_hold_ == 0});
    collectives_to_hold_ = std::max(collectives_to_hold_ - 1, 0);
  }

  bool OnCompared(const absl::Status& result, std::span<const Descriptor> descriptors) override {
    const MutexLock lock(mutex_);
    return collectives_ != nullptr && collectives_->OnCompared(result, descriptors);
  }

  void OnMatched(const std::shared_ptr<AsyncTask>& pending) override {
    pending->task.operation.kind == OpKind::kSend ? PlaceSend(pending) : PlaceReceive(pending);
  }

  void PlaceReceive(const std::shared_ptr<AsyncTask>& pending) {
    const Operation& receive = pending->task.operation;
    const Place bid = sequencer_->Bid();
    const auto place = std::make_shared<Place>();
    signals_.Tell(receive.root, {Topic::kBid, receive.tag}, BytesOf(bid));
    signals_
        .Expect(receive.root, {Topic::kPlace, receive.tag}, MutableBytesOf(*place), &pending->entry)
        .OnDone([=, this](const absl::Status& result) {
          Settle(pending, bid, result.ok() ? *place : bid);
        });
  }

  void PlaceSend(const std::shared_ptr<AsyncTask>& pending) {
    const Rank peer = pending->task.operation.root;
    const int64_t tag = pending->task.operation.tag;
    const auto theirs = std::make_shared<Place>();
    signals_.Expect(peer, {Topic::kBid, tag}, MutableBytesOf(*theirs), &pending->entry)
        .OnDone([=, this](const absl::Status& result) {
          if (!result.ok()) return pending->Finish(comm_state(), result);
          const Place bid = sequencer_->Bid();
          const Place place = std::max(bid, *theirs);
          signals_.Tell(peer, {Topic::kPlace, tag}, BytesOf(place));
          Settle(pending, bid, place);
        });
  }

  // Every bid is settled, if only after a failure, so that no message is left behind it.
  void Settle(const std::shared_ptr<AsyncTask>& settled, Place bid, Place place) {
    std::vector<std::shared_ptr<AsyncTask>> refused;
    {
      const MutexLock lock(mutex_);
      messages_.emplace(place, settled);
      for (const Place next : sequencer_->Settle(bid, place)) {
        const std::shared_ptr<AsyncTask> pending = std::move(messages_.extract(next).mapped());
        const bool taken =
            comm_state().status().ok() &&
            EngineFor(pending->task.operation, *pending->task.gpu)
                .Enqueue({.pending = pending, .compared = absl::OkStatus(), .place = next});
        if (!taken) refused.push_back(pending);
      }
    }
    for (const std::shared_ptr<AsyncTask>& pending : refused)
      pending->Finish(comm_state(), comm_state().status());
  }

  Engine& EngineFor(const Operation& operation, Gpu& gpu) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::unique_ptr<Engine>& engine = engines_[StagingSlotOf(operation)];
    if (engine != nullptr) return *engine;
    const bool message = IsPointToPoint(operation.kind);
    std::vector<Rank> members;
    for (int rank = 0; !message && rank < roster().size(); ++rank) members.emplace_back(rank);
    if (operation.kind == OpKind::kSend) members = {roster().rank(), operation.root};
    if (operation.kind == OpKind::kRecv) members = {operation.root, roster().rank()};
    engine = std::make_unique<Engine>(context_, gpu, members, message ? members[0].value() : -1);
    return *engine;
  }

  // The callbacks of `signals_` use all of these, so they outlive it.
  const std::shared_ptr<Sequencer> sequencer_ = std::make_shared<Sequencer>(roster().rank());
  Mutex mutex_;
  Work last_gpu_collective_ ABSL_GUARDED_BY(mutex_);
  int collectives_to_hold_ ABSL_GUARDED_BY(mutex_) = 0;
  // Those that are settled, while an earlier bid is not.
  std::map<Place, std::shared_ptr<AsyncTask>> messages_ ABSL_GUARDED_BY(mutex_);
  // By staging slot. None is added after a failure.
  std::map<int, std::unique_ptr<Engine>> engines_ ABSL_GUARDED_BY(mutex_);
  Engine* collectives_ ABSL_GUARDED_BY(mutex_) = nullptr;

  Signals signals_;
  Engine::Context context_;
  std::unique_ptr<Communicator> host_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(host::Connections connections,
                                                               Gpu* gpu, bool staged,
                                                               Predecessors& predecessors) {
  ASSIGN_OR_RETURN(const Library* nccl, Library::Load());
  auto communicator = std::make_unique<NcclCommunicator>(connections, *nccl, predecessors);
  const absl::Status connected = communicator->Connect(std::move(connections), gpu, staged);
  // On record now, since the destructor may wait for the GPU.
  if (!connected.ok()) communicator->comm_state().Fail(connected);
  RETURN_IF_ERROR(connected);
  return communicator;
}

}  // namespace stayline::nccl
