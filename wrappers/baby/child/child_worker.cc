#include "wrappers/baby/child/child_worker.h"

#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "backends/nccl/library.h"
#include "base/pacer.h"
#include "base/shared_memory.h"
#include "base/spinner.h"
#include "base/status.h"
#include "base/suspects.h"
#include "wrappers/backends.h"

namespace stayline::baby {
namespace {

// Has the parent make the copies. It needs no deadline, for the parent has one.
class ParentStager final : public Stager {
 public:
  ParentStager(ChildWorker& worker, uint64_t id, MutableBytes window,
               std::atomic<uint32_t>& copies_done)
      : worker_(worker), id_(id), window_(window), copies_done_(copies_done) {}

  MutableBytes window() const override { return window_; }

  absl::Status Copy(std::span<const CopyOp> copies, absl::Time deadline) override {
    RETURN_IF_ERROR(BeginCopy(copies, deadline));
    AwaitLast();
    return absl::OkStatus();
  }

  absl::Status BeginCopy(std::span<const CopyOp> copies, absl::Time /*deadline*/) override {
    AwaitLast();
    // The first copy request is made even if empty. Until then the window may hold outputs of an
    // earlier operation that the parent has yet to deliver.
    if (copies.empty() && awaited_.has_value()) return absl::OkStatus();
    wire::baby::Reply reply;
    reply.set_id(id_);
    wire::baby::CopyRequest& copy_request = *reply.mutable_copy_request();
    for (const CopyOp& copy : copies) {
      wire::baby::CopyRequest::CopyOp& out = *copy_request.add_copies();
      out.set_deliver(copy.way == CopyOp::Way::kDeliver);
      out.set_far(reinterpret_cast<uintptr_t>(copy.far));
      out.set_offset(copy.offset);
      out.set_bytes(copy.bytes);
    }
    awaited_ = copies_done_ + 1;
    worker_.Send(reply);
    return absl::OkStatus();
  }

 private:
  void AwaitLast() const {
    for (const Pacer pacer; awaited_.has_value() && copies_done_ != *awaited_;) pacer.Pause();
  }

  ChildWorker& worker_;
  const uint64_t id_;
  const MutableBytes window_;
  std::atomic<uint32_t>& copies_done_;
  std::optional<uint32_t> awaited_;  // What `copies_done_` is once the last one is over.
};

absl::StatusOr<net::Listener> ReceiveListener(const net::Socket& parent,
                                              const wire::baby::Configure& configure) {
  ASSIGN_OR_RETURN(const net::Waiter waiter,
                   net::Waiter::Create(absl::Nanoseconds(configure.timeout_ns()), {}));
  std::vector<net::Socket> sockets;
  while (std::ssize(sockets) < configure.sockets()) {
    ASSIGN_OR_RETURN(Fd socket, parent.ReceiveFd(waiter));
    if (!socket.valid()) return Error(kExhausted, "the group's child got no listener");
    sockets.push_back(net::Socket::Adopt(std::move(socket)));
  }
  net::CallOptions options = {.transport = static_cast<Transport>(configure.transport())};
  if (configure.has_key()) {
    configure.key().copy(reinterpret_cast<char*>(options.key.emplace().data()), sizeof(net::Key));
  }
  return net::Listener::Adopt(configure.handles(configure.rank()), options, std::move(sockets));
}

}  // namespace

absl::StatusOr<std::byte*> Mappings::BaseOf(const wire::baby::Region& region, Gpu* gpu) {
  const MutexLock lock(mutex_);
  Gpu::Memory& memory = mapped_[region.id()];
  if (memory == nullptr) {
    ASSIGN_OR_RETURN(memory, Map(region, gpu));
  }
  return memory.get();
}

void Mappings::Forget(uint64_t id) {
  decltype(mapped_)::node_type mapping;  // Undone after the lock is released.
  const MutexLock lock(mutex_);
  mapping = mapped_.extract(id);
}

absl::StatusOr<Gpu::Memory> Mappings::Map(const wire::baby::Region& region, Gpu* gpu) const {
  if (gpu != nullptr) {
    Gpu::IpcHandle handle = {};
    region.ipc_handle().copy(handle.data(), handle.size());
    return gpu->Import(handle);
  }
  ASSIGN_OR_RETURN(SharedMemory mapping, SharedMemory::Map(arena_, region.bytes(), region.id()));
  const auto owner = std::make_shared<SharedMemory>(std::move(mapping));
  return Gpu::Memory(owner, owner->bytes().data());
}

ChildWorker::ChildWorker(ChildChannel channel, Fd arena)
    : channel_(std::move(channel)),
      mappings_(std::move(arena)),
      replies_(channel_.OutboxOf(kReplies)) {}

void ChildWorker::Serve(RingId ring) {
  Inbox commands = channel_.InboxOf(ring);
  wire::baby::Command command;
  for (Spinner spinner;;) {
    const absl::StatusOr<bool> heard = commands.Take(command);
    const absl::Status obeyed = heard.value_or(false) ? Execute(command) : heard.status();
    if (!obeyed.ok()) Report(command.id(), obeyed);
    if (spinner.Spin(heard.value_or(false))) continue;
    commands.Doze();
    commands.Sleep(absl::InfiniteFuture());
  }
}

void ChildWorker::Send(const wire::baby::Reply& reply) {
  const MutexLock lock(mutex_);
  replies_.Post(reply);
  for (const Pacer pacer; !replies_.Flush();) pacer.Pause();
}

absl::Status ChildWorker::Execute(const wire::baby::Command& command) {
  const uint64_t id = command.id();
  if (command.has_prepare()) {
    Prepare(command.prepare()).IgnoreError();  // Configure tries again, and is listened to.
  } else if (command.has_configure()) {
    Report(id, Configure(command.configure()));
  } else if (command.has_run()) {
    configured_.wait();
    ASSIGN_OR_RETURN(Task task, TaskOf(id, command.run()));
    communicator_->Start(std::move(task)).OnDone([this, id](const absl::Status& result) {
      // The parent says for itself which operation a failure has hit.
      Report(id, result.ok() ? result : communicator_->comm_state().status());
    });
  } else {
    mappings_.Forget(command.forget());
    Report(id, absl::OkStatus());
  }
  return absl::OkStatus();
}

absl::Status ChildWorker::Prepare(const wire::baby::Prepare& prepare) {
  if (static_cast<BackendKind>(prepare.backend()) != BackendKind::kNccl) return absl::OkStatus();
  RETURN_IF_ERROR(nccl::Library::Load(prepare.nccl_path()).status());
  if (prepare.gpu() < 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(Gpu* const gpu, claim_.Take(prepare.gpu()));
  gpu->LoadKernels().IgnoreError();
  return absl::OkStatus();
}

absl::Status ChildWorker::Configure(const wire::baby::Configure& configure) {
  const BackendOptions options = {.kind = static_cast<BackendKind>(configure.prepare().backend())};
  ASSIGN_OR_RETURN(net::Listener listener, ReceiveListener(channel_.socket(), configure));
  ASSIGN_OR_RETURN(host::Configuration configuration,
                   host::Configuration::Check(
                       {.id = configure.id(),
                        .handles = {configure.handles().begin(), configure.handles().end()},
                        .timeout = absl::Nanoseconds(configure.timeout_ns()),
                        .names = {configure.names().begin(), configure.names().end()}},
                       listener.handle()));
  const std::shared_ptr<CommunicatorState> comm_state = configuration.comm_state;
  comm_state->LogNothing();  // The parent does.
  // Said at once: the backend may take long to clean up, or never finish.
  on_failure_ = std::make_unique<std::stop_callback<std::function<void()>>>(
      comm_state->failed(), [this, comm_state] { Report(0, comm_state->status()); });

  RETURN_IF_ERROR(Prepare(configure.prepare()));
  ASSIGN_OR_RETURN(auto pool, host::LinkPool::Open(std::move(listener)));
  Backend& backend = backend_.emplace(options, std::move(pool), true);
  ASSIGN_OR_RETURN(communicator_, backend.Open(std::move(configuration), claim_.gpu(),
                                               std::bind_front(&ChildWorker::Share, this)));
  configured_.count_down();
  return absl::OkStatus();
}

void ChildWorker::Share(host::Lane lane, const std::shared_ptr<const net::Socket>& socket) {
  for (const Pacer pacer; !channel_.socket().TrySendFd(socket->descriptor()).value_or(true);) {
    pacer.Pause();
  }
  wire::baby::Reply reply;
  reply.set_lent(lane);
  Send(reply);
}

absl::StatusOr<Task> ChildWorker::TaskOf(uint64_t id, const wire::baby::Run& run) {
  Task task = {{.kind = static_cast<OpKind>(run.kind()),
                .reduce_op = static_cast<ReduceOp>(run.reduce_op()),
                .root = Rank(run.root()),
                .tag = run.tag(),
                .scale = run.scale(),
                .weight = run.weight(),
                .timeout = absl::Nanoseconds(run.timeout_ns()),
                .blocking = true,
                .quantized = run.quantized()}};
  Buffer type = {.dtype = static_cast<DType>(run.dtype()), .raw_size = run.raw_size()};
  if (run.gpu() >= 0) {
    ASSIGN_OR_RETURN(task.gpu, claim_.Take(run.gpu()));
    type.device = {Device::Kind::kCuda, run.gpu()};
  }
  absl::InlinedVector<std::byte*, 2> bases;
  for (const wire::baby::Region& region : run.regions()) {
    ASSIGN_OR_RETURN(bases.emplace_back(), mappings_.BaseOf(region, task.gpu));
  }
  if (run.window() >= 0) {
    task.stager =
        std::make_shared<ParentStager>(*this, id, MutableBytes(bases[0], run.regions(0).bytes()),
                                       channel_.shared().copies_done[run.window()]);
  }
  const auto list = [&](const auto& operands, Buffers& side) {
    for (const wire::baby::Operand& operand : operands) {
      const bool far = task.stager != nullptr || bases.empty();
      Buffer& buffer = side.emplace_back(type);
      buffer.count = operand.count();
      buffer.data = far ? std::bit_cast<std::byte*>(operand.offset())
                        : bases[operand.region()] + operand.offset();
    }
  };
  list(run.inputs(), task.operands.inputs);
  list(run.outputs(), task.operands.outputs);
  return task;
}

void ChildWorker::Report(uint64_t id, const absl::Status& result) {
  wire::baby::Reply reply;
  reply.set_id(id);
  if (!result.ok()) {
    wire::baby::Failure& failure = *reply.mutable_failed();
    failure.set_code(static_cast<int>(result.code()));
    failure.set_message(std::string(result.message()));
    for (const Rank rank : Suspects(result, Suspicion::kUnreachable)) failure.add_unreachable(rank);
    for (const Rank rank : Suspects(result, Suspicion::kLate)) failure.add_late(rank);
  }
  Send(reply);
}

}  // namespace stayline::baby
