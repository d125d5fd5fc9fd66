#include "backends/nccl/engine.h"

#include <algorithm>
#include <utility>

#include "base/environment.h"
#include "base/hash.h"
#include "base/status.h"
#include "net/interface.h"

namespace stayline::nccl {
namespace {

// A peer that dies or aborts closes its connections on the host no later than NCCL's.
constexpr absl::Duration kTimeToHearOfALoss = absl::Seconds(1);

// Equal where NCCL takes two ranks to be on one GPU.
uint64_t IdentityOf(const Gpu& gpu) {
  const std::string host = Setting("", "NCCL_HOSTID", net::HostName());
  const std::array<char, 16> uuid = gpu.uuid();
  return Hash(BytesOf(uuid), Hash(BytesOf(host)));
}

}  // namespace

Engine::Engine(const Context& context, Gpu& gpu, std::vector<Rank> members, int64_t tag)
    : context_(context),
      gpu_(gpu),
      members_(std::move(members)),
      peers_(members_),
      tag_(tag),
      on_failure_(context.comm_state.failed(), [this] {
        const MutexLock lock(state_->mutex);
        state_->stop = true;
        state_->drain_since = SteadyNow();
        for (const auto& [number, op] : state_->ops) {
          if (op.turn != nullptr) op.turn->Pass();
        }
        state_->changed.NotifyAll();
      }) {
  const auto self = std::ranges::find(peers_, context.comm_state.roster().rank());
  const LaunchOptions options = {.nccl = context.nccl,
                                 .gpu = gpu,
                                 .rank = static_cast<int>(self - peers_.begin()),
                                 .size = static_cast<int>(members_.size()),
                                 .predicts = context.predicts,
                                 .sequencer = context.sequencer,
                                 .aborts_running = context.predecessors.aborts_running()};
  peers_.erase(self);
  neighbors_ = tag < 0 ? context.neighbors : Neighbors{peers_};
  launch_thread_ = std::thread(RunLaunchThread, state_, options);
  thread_ = std::thread([this] { Run(); });
}

absl::Status Engine::Connect(absl::Time deadline) {
  if (std::exchange(connected_, true)) return absl::OkStatus();
  RETURN_IF_ERROR(CheckGpusDiffer(deadline));
  if (!peers_.empty()) RETURN_IF_ERROR(ShareId(deadline));
  return AwaitAll([](const LaunchState& state)
                      ABSL_NO_THREAD_SAFETY_ANALYSIS { return state.connected; },
                  Topic::kConnected, deadline, "NCCL did not finish setting up");
}

bool Engine::Enqueue(PendingOp op) {
  const MutexLock lock(state_->mutex);
  if (state_->stop) return false;
  if (op.compared.has_value()) ++compared_;
  state_->ops.emplace(enqueued_++, std::move(op));
  state_->changed.NotifyAll();
  return true;
}

bool Engine::OnCompared(const absl::Status& result, std::span<const Descriptor> descriptors) {
  const MutexLock lock(state_->mutex);
  if (compared_ == enqueued_) return false;
  PendingOp& op = state_->ops.at(compared_++);
  op.compared = result;
  if (result.ok()) {
    context_.sequencer->OnCompared(compared_);
    op.descriptors.assign(descriptors.begin(), descriptors.end());
  }
  state_->changed.NotifyAll();
  return true;
}

void Engine::Run() {
  absl::Status status;
  for (int64_t number = 0; status.ok(); ++number) {
    std::shared_ptr<AsyncTask> pending;
    const auto take = [&](const LaunchState& state) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (number < compared_ && state.ops.at(number).compared->ok())
        pending = state.ops.at(number).pending;
      return pending != nullptr;
    };
    absl::Time never = absl::InfiniteFuture();
    status = Await(take, never, "");
    if (status.ok()) status = AwaitOutcome(number, *pending);
    if (!status.ok()) break;
    {
      std::map<int64_t, PendingOp>::node_type done;  // Its keep-alive goes after the lock.
      const MutexLock lock(state_->mutex);
      done = state_->ops.extract(number);
    }
    last_end_ = SteadyNow();
    if (!peers_.empty()) context_.predecessors.OnSuccess();
    pending->Finish(context_.comm_state, status);
  }
  context_.comm_state.Fail(status);
  Close();
}

absl::Status Engine::AwaitOutcome(int64_t number, const AsyncTask& pending) {
  const bool message = IsPointToPoint(pending.entry.descriptor.kind);
  const absl::Time deadline =
      message ? pending.entry.deadline()
              : std::max(pending.entry.begun, last_end_) + pending.entry.timeout;
  RETURN_IF_ERROR(Connect(deadline));
  return AwaitAll([number](const LaunchState& state)
                      ABSL_NO_THREAD_SAFETY_ANALYSIS { return state.completed > number; },
                  Topic::kCompleted, deadline,
                  "all ranks began it, but it never ended on this rank's GPU");
}

absl::Status Engine::CheckGpusDiffer(absl::Time deadline) {
  // Else whichever replica came first would train alone, and the others would die in turn.
  const std::string shortage = Environment(kGpuShortageVariable);
  if (!shortage.empty()) return Error(kBadArgument, shortage);
  const uint64_t own = IdentityOf(gpu_);
  Signals::Round round(context_.signals, neighbors_, {Topic::kGpu, tag_}, own);
  ASSIGN_OR_RETURN(const std::vector<uint64_t> all, round.Finish(deadline, "finish connecting"));
  const auto same = std::ranges::find_if(peers_, [&](Rank peer) { return all[peer] == own; });
  if (same == peers_.end()) return absl::OkStatus();
  const Roster& roster = context_.comm_state.roster();
  return Error(kBadArgument, roster.Describe(roster.rank()), " and ", roster.Describe(*same),
               " are on the same GPU, and NCCL ",
               "needs one for each. Start no more processes than there are GPUs, with each shard ",
               "on that of its LOCAL_RANK; or share GPUs over the host backend, with ",
               "STAYLINE_BACKEND=host or in C++ kHost");
}

// By now all members are known to be here, so the id will hardly go unused.
absl::Status Engine::ShareId(absl::Time deadline) {
  const Topic topic = {Topic::kId, tag_};
  UniqueId id = {};
  if (members_[0] == context_.comm_state.roster().rank()) {
    RETURN_IF_ERROR(context_.comm_state.status());
    ASSIGN_OR_RETURN(id, context_.nccl.MakeId());
    for (const Rank peer : neighbors_.peers) context_.signals.Tell(peer, topic, BytesOf(id));
  } else {
    const Rank from = neighbors_.parent.value_or(members_[0]);
    const Work told = context_.signals.Expect(from, topic, MutableBytesOf(id));
    RETURN_IF_ERROR(context_.signals.Await({&from, 1}, {&told, 1}, deadline, "send NCCL's id"));
  }
  for (const auto& child : neighbors_.children)
    context_.signals.Tell(child.head, topic, BytesOf(id));
  const MutexLock lock(state_->mutex);
  state_->id = id;
  state_->changed.NotifyAll();
  return absl::OkStatus();
}

absl::Status Engine::AwaitAll(absl::FunctionRef<bool(const LaunchState&)> condition,
                              Topic::Kind topic, absl::Time deadline,
                              const std::string& otherwise) {
  // Begun first, so that a peer's death ends the wait. NCCL may never notice it.
  Signals::Round round(context_.signals, neighbors_, {topic, tag_});
  RETURN_IF_ERROR(Await(condition, deadline, otherwise));
  return round.Finish(deadline, topic == Topic::kConnected ? "set NCCL up" : "finish it").status();
}

absl::Status Engine::Await(absl::FunctionRef<bool(const LaunchState&)> condition,
                           absl::Time& deadline, const std::string& otherwise) {
  const bool idle = otherwise.empty();
  const MutexLock lock(state_->mutex);
  while (!condition(*state_)) {
    if (state_->stop) return context_.comm_state.status();
    if (!idle && !state_->error.ok()) return Blame(state_->error);
    if (!state_->changed.Wait(state_->mutex, idle ? deadline : Adjusted(deadline))) {
      if (SteadyNow() >= Adjusted(deadline)) return Error(kDeadline, "timed out: ", otherwise);
    }
  }
  if (!idle) deadline = Adjusted(deadline);
  return absl::OkStatus();
}

absl::Time Engine::Adjusted(absl::Time deadline) const {
  for (const auto& [number, op] : state_->ops) {
    const CommunicatorState::Entry& entry = op.pending->entry;
    if (!op.place.has_value()) return std::max(deadline, op.excused_until + entry.timeout);
    // Messages do not wait for each other, so each has its own deadline.
    deadline = std::min(deadline, entry.deadline());
  }
  return deadline;
}

// NCCL's codes do not tell a lost peer from a fault here: a full /dev/shm and a peer's closed
// socket are both system errors, and a peer lost during set-up can be an internal or a CUDA error.
// The connections on the host do tell.
absl::Status Engine::Blame(const absl::Status& error) {
  const absl::Time until =
      SteadyNow() + (peers_.empty() ? absl::ZeroDuration() : kTimeToHearOfALoss);
  while (!state_->stop && state_->changed.Wait(state_->mutex, until)) {
  }
  if (state_->stop) return context_.comm_state.status();
  return error.code() == kPeerLost ? context_.predecessors.OnNetworkError(error, !state_->connected)
                                   : error;
}

void Engine::Close() {
  CommunicatorState& comm_state = context_.comm_state;
  std::map<int64_t, PendingOp> ops;
  absl::Status hang;
  {
    const MutexLock lock(state_->mutex);
    while (!state_->stop || compared_ < enqueued_) state_->changed.Wait(state_->mutex);
    hang = AwaitDrain();
    // If kernels may still use the buffers, the tasks and their keep-alives stay in the state.
    ops = hang.ok() ? std::exchange(state_->ops, {}) : state_->ops;
  }
  if (hang.ok()) {
    context_.predecessors.Adopt(std::move(launch_thread_), state_, comm_state.roster().id(),
                                comm_state.timeout());
  } else {
    Predecessors::Abandon(std::move(launch_thread_), hang, comm_state.roster().id());
  }
  for (auto& [number, op] : ops) {
    const absl::Status result = op.compared->ok() ? comm_state.status() : *op.compared;
    op.held.reset();
    if (hang.ok()) {
      op.pending->Finish(comm_state, result);
    } else {
      const absl::Status cause = comm_state.End(op.pending->entry, result);
      op.pending->promise.Complete(Error(kGpuFailed, cause.message(), "; ", hang.message()));
    }
  }
}

// A program may have queued much work ahead of an operation, and that is no hang before its
// timeout. With no operation there are no buffers to wait for.
absl::Status Engine::AwaitDrain() {
  using enum LaunchState::Drain;
  absl::Time inputs_due = SteadyNow();
  for (const auto& [number, op] : state_->ops) {
    const CommunicatorState::Entry& entry = op.pending->entry;
    inputs_due =
        std::max(inputs_due, entry.begun + std::min(entry.timeout, context_.comm_state.timeout()));
  }
  while (state_->drain != kDone && !state_->ops.empty()) {
    const bool inputs = state_->drain == kInputs;
    const absl::Time limit =
        (inputs ? inputs_due : state_->drain_since) + context_.predecessors.abort_timeout();
    if (SteadyNow() >= limit) {
      return inputs ? Error(kGpuFailed, "GPU ", gpu_.index(),
                            " hangs: the work ahead of an operation never ended")
                    : Predecessors::AbortHangs(context_.predecessors.abort_timeout());
    }
    state_->changed.Wait(state_->mutex, limit);
  }
  return absl::OkStatus();
}

}  // namespace stayline::nccl
