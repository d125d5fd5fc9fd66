#include "wrappers/baby/baby_communicator.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/pacer.h"
#include "base/spinner.h"
#include "base/status.h"
#include "base/suspects.h"

namespace stayline::baby {
namespace {

// A child that is well keeps the deadlines itself, and can say who is late. It gets this much
// longer to do so.
constexpr absl::Duration kGrace = absl::Milliseconds(250);

// Such an operation is over sooner than its caller could go to sleep and be woken.
constexpr size_t kBriefBytes = 4096;

constexpr uint64_t kConfigureId = 0;

absl::Status Unanswered(absl::Duration timeout) {
  return Error(kDeadline, "timed out after ", absl::FormatDuration(timeout),
               ": the group's child does not answer, and is killed");
}

absl::Status ErrorOf(const wire::baby::Failure& failure) {
  absl::Status error = Error(static_cast<absl::StatusCode>(failure.code()), failure.message());
  const auto suspect = [&error](Suspicion suspicion, const auto& ranks) {
    if (!ranks.empty())
      error = WithSuspects(error, suspicion, std::vector<Rank>(ranks.begin(), ranks.end()));
  };
  suspect(Suspicion::kUnreachable, failure.unreachable());
  suspect(Suspicion::kLate, failure.late());
  return error;
}

}  // namespace

BabyCommunicator::BabyCommunicator(std::shared_ptr<CommunicatorState> shared,
                                   std::unique_ptr<ChildProcess> child,
                                   const net::Listener& listener,
                                   const host::SocketObserver& on_lent, Arena& arena,
                                   const BackendOptions& options,
                                   std::function<void()> on_child_gone)
    : Communicator(std::move(shared)),
      patience_(options.abort_timeout),
      on_child_gone_(std::move(on_child_gone)),
      listener_(listener),
      child_(std::move(child)),
      sockets_(child_->channel().socket(), on_lent),
      replies_(child_->channel().InboxOf(kReplies)),
      queues_{Queue{child_->channel().OutboxOf(kCollectives)},
              Queue{child_->channel().OutboxOf(kOthers)}},
      packer_(std::make_shared<Packer>(arena, options.kind)),
      leases_([this](uint64_t region) { Forget(region); }),
      deleter_(patience_),
      on_failure_(comm_state().failed(),
                  [this] {
                    child_->Kill();
                    sockets_.Shutdown();
                    replies_.Wake();
                  }),
      thread_([this] {
        comm_state().Fail(Tend());
        Close();
      }) {}

BabyCommunicator::~BabyCommunicator() {
  comm_state().Abort("the group was closed");
  thread_.join();
}

absl::Status BabyCommunicator::Configure(const wire::baby::Prepare& prepare,
                                         const host::Configuration& configuration) {
  const std::stop_callback on_cancel(configuration.cancel,
                                     [this] { comm_state().Abort("cancelled"); });
  const absl::Duration left = std::max(configuration.deadline - SteadyNow(), absl::Milliseconds(1));
  wire::baby::Command command;
  command.set_id(kConfigureId);
  wire::baby::Configure& configure = *command.mutable_configure();
  *configure.mutable_prepare() = prepare;
  configure.set_id(roster().id());
  configure.set_rank(roster().rank());
  for (const std::string& handle : configuration.members->handles) configure.add_handles(handle);
  configure.set_sockets(static_cast<int>(listener_.sockets().size()));
  configure.set_transport(static_cast<uint32_t>(listener_.options().transport));
  if (const auto& key = listener_.options().key) configure.set_key(key->data(), key->size());
  for (const std::string& name : roster().names()) configure.add_names(name);
  configure.set_timeout_ns(absl::ToInt64Nanoseconds(left));

  // These go first, so that the child never waits for them. If it does not take them it is dead or
  // late, and that is found out below.
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(left, comm_state().failed()));
  for (const net::Socket& socket : listener_.sockets()) {
    if (!child_->channel().socket().SendFd(socket.descriptor(), waiter).ok()) break;
  }
  {
    const MutexLock lock(mutex_);
    queues_[kCollectives].outbox.Post(command);
  }
  replies_.Wake();

  const Work done = configured_.work();
  done.WaitFor(configuration.deadline + kGrace - SteadyNow()).IgnoreError();
  if (!done.done()) comm_state().Fail(Unanswered(comm_state().timeout()));
  return done.done() ? done.Wait() : comm_state().status();
}

Work BabyCommunicator::Start(Task&& task) {
  if (task.operation.sender != nullptr) {
    return Work(Error(kUnsupported, "recv: in a Baby group it has to name the sender"));
  }
  const bool brief = task.operation.blocking && task.operands.any().bytes() <= kBriefBytes;
  const auto order = std::make_shared<Order>(Order{.pending = {std::move(task)}});
  const Work work = order->pending.promise.work();
  if (const absl::Status placed = Place(order); !placed.ok()) {
    Begin(*order);
    order->pending.Finish(comm_state(), placed);
  }
  replies_.Wake();
  for (Spinner spinner; brief && !work.done() && spinner.Spin(false);) {
  }
  return work;
}

absl::Status BabyCommunicator::Place(const std::shared_ptr<Order>& order) {
  const Task& task = order->pending.task;
  const bool message = IsPointToPoint(task.operation.kind);
  const MutexLock lock(mutex_);
  Queue& queue = queues_[message ? kOthers : kCollectives];
  order->descriptor = Descriptor::Of(task.operation, task.operands, message ? 0 : sequence_++);
  RETURN_IF_ERROR(comm_state().status());  // Always an error once it is closed.
  order->descriptor.over_nccl = packer_->ForNccl(task);

  wire::baby::Run& run = *order->command.mutable_run();
  run.set_timeout_ns(
      absl::ToInt64Nanoseconds(task.operation.timeout.value_or(comm_state().timeout())));
  ASSIGN_OR_RETURN(order->packed, packer_->Pack(task, !message && queue.orders.empty(), run));
  for (const std::shared_ptr<const Region>& region : order->packed.regions) leases_.Grant(*region);

  if (message || queue.orders.empty()) Begin(*order);
  order->command.set_id(++last_id_);
  queue.orders.emplace(last_id_, order);
  queue.held.push_back(order);
  Release(queue).IgnoreError();  // The thread will meet the same error.
  return absl::OkStatus();
}

void BabyCommunicator::Begin(Order& order) {
  if (std::exchange(order.begun, true)) return;
  order.pending.entry = comm_state().Begin(order.descriptor, order.pending.task.operation);
}

// A killed child's wait for one of our events, or ours for one of its, might never end. So streams
// are ordered through the host.
absl::StatusOr<bool> BabyCommunicator::Release(Queue& queue) {
  for (; !queue.held.empty(); queue.held.pop_front()) {
    Order& order = *queue.held.front();
    ASSIGN_OR_RETURN(const bool ready, order.pending.task.ready.Reached());
    if (!ready) break;
    // Time spent here is not the child's to spend again, or it would be killed before it could say
    // who is late.
    if (order.begun && SteadyNow() - order.pending.entry.begun > kGrace / 2) {
      const absl::Duration left =
          std::max(order.pending.entry.deadline() - SteadyNow(), kGrace / 2);
      order.command.mutable_run()->set_timeout_ns(absl::ToInt64Nanoseconds(left));
    }
    queue.outbox.Post(order.command);
  }
  return !queue.outbox.Flush() || !queue.held.empty();
}

void BabyCommunicator::Forget(uint64_t region) {
  const MutexLock lock(mutex_);
  if (closed_) return;
  wire::baby::Command command;
  command.set_id(++last_id_);
  command.set_forget(region);
  forgetting_[last_id_] = region;
  queues_[kOthers].outbox.Post(command);
  replies_.Wake();
}

absl::Status BabyCommunicator::Tend() {
  // Steady traffic must not hide that some operation is late or held.
  constexpr int kRepliesBetweenReviews = 64;
  wire::baby::Reply reply;
  Spinner spinner;
  Pacer pacer;
  bool ended = false;
  for (int64_t replies = 0; !comm_state().failed().stop_requested();) {
    ASSIGN_OR_RETURN(const bool heard, replies_.Take(reply));
    if (heard) RETURN_IF_ERROR(Hear(reply));
    if (heard && ++replies % kRepliesBetweenReviews == 0) RETURN_IF_ERROR(Review({}).status());
    if (heard) pacer = Pacer();
    // The child's last words are read before its death counts.
    if (!heard && ended) {
      return Error(kPeerLost, "the group's child ", child_->Reap());
    }
    if (spinner.Spin(heard)) continue;
    replies_.Doze();
    ASSIGN_OR_RETURN(const absl::Time wake_at, Review(pacer.Next()));
    if (!comm_state().failed().stop_requested()) ended = replies_.Sleep(wake_at, child_->exit_fd());
    if (wake_at == absl::InfiniteFuture()) pacer = Pacer();
  }
  return comm_state().status();
}

absl::Status BabyCommunicator::Hear(const wire::baby::Reply& reply) {
  if (reply.has_failed()) return ErrorOf(reply.failed());
  if (reply.has_lent()) {
    sockets_.Take(static_cast<host::Lane>(reply.lent()));
    return absl::OkStatus();
  }
  const uint64_t id = reply.id();
  if (id == kConfigureId && !configured_.work().done()) {
    configured_.Complete(absl::OkStatus());
    return absl::OkStatus();
  }
  std::shared_ptr<Order> order;
  decltype(forgetting_)::node_type forgotten;
  {
    const MutexLock lock(mutex_);
    for (const Queue& queue : queues_) {
      if (queue.orders.contains(id)) order = queue.orders.at(id);
    }
    forgotten = forgetting_.extract(id);
  }
  if (!forgotten.empty()) {
    deleter_.Drop(leases_.Returned(forgotten.mapped()));
    return absl::OkStatus();
  }
  if (order == nullptr) return Error(kCorrupt, "the group's child answers what nobody asked");

  const PackedOperands& packed = order->packed;
  if (reply.has_copy_request()) {
    RETURN_IF_ERROR(RunCopies(reply.copy_request(), order->pending.task.operands, packed));
    if (packed.window != nullptr) ++child_->channel().shared().copies_done[packed.window->number];
    return absl::OkStatus();
  }
  if (!packed.deliveries.empty()) RETURN_IF_ERROR(packed.window->bounce.Copy(packed.deliveries));
  Complete(id, *order);
  return absl::OkStatus();
}

void BabyCommunicator::Complete(uint64_t id, Order& order) {
  {
    const MutexLock lock(mutex_);
    Begin(order);  // One on the host may overtake those on the GPU.
    for (Queue& queue : queues_) queue.orders.erase(id);
    const Orders& collectives = queues_[kCollectives].orders;
    if (!collectives.empty()) Begin(*collectives.begin()->second);
  }
  order.packed = {};
  order.pending.Finish(comm_state(), absl::OkStatus());
}

absl::StatusOr<absl::Time> BabyCommunicator::Review(absl::Duration pause) {
  const absl::Time now = SteadyNow();
  absl::Time wake_at = absl::InfiniteFuture();
  const MutexLock lock(mutex_);
  for (Queue& queue : queues_) {
    ASSIGN_OR_RETURN(const bool waiting, Release(queue));
    if (waiting) wake_at = std::min(wake_at, now + pause);
    for (const auto& [id, order] : queue.orders) {
      if (!order->begun) break;
      const CommunicatorState::Entry& entry = order->pending.entry;
      const bool held = !queue.held.empty() && id >= queue.held.front()->command.id();
      const absl::Time deadline = entry.deadline() + (held ? absl::ZeroDuration() : kGrace);
      if (now >= deadline) return held ? Readiness::TimedOut() : Unanswered(entry.timeout);
      wake_at = std::min(wake_at, deadline);
    }
  }
  return wake_at;
}

void BabyCommunicator::Close() {
  std::vector<std::shared_ptr<Order>> orders;
  std::shared_ptr<Packer> packer;
  {
    const MutexLock lock(mutex_);
    closed_ = true;
    packer.swap(packer_);
    for (Queue& queue : queues_) {
      for (const auto& [id, order] : std::exchange(queue.orders, {})) orders.push_back(order);
      queue.held.clear();
    }
  }
  // All that the child can reach is in these, so the callers' keep-alives need not wait for it.
  auto in_use = std::make_shared<std::tuple<std::shared_ptr<void>, std::shared_ptr<void>>>(
      leases_.EndAll(), std::move(packer));
  Reap(child_, patience_, in_use);
  if (!configured_.work().done()) configured_.Complete(comm_state().status());
  for (const std::shared_ptr<Order>& order : orders) {
    Begin(*order);
    order->packed = {};
    order->pending.Finish(comm_state(), comm_state().status());
  }
  deleter_.Drop(std::move(in_use));
  on_child_gone_();
}

}  // namespace stayline::baby
