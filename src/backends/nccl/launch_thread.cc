#include "backends/nccl/launch_thread.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"

#include "backends/nccl/algorithms.h"
#include "backends/nccl/predictor.h"
#include "base/pacer.h"
#include "base/status.h"
#include "group/alone.h"
#include "group/slices.h"

namespace stayline::nccl {
namespace {

// A launch blocks when its stream holds about a thousand, and a blocked thread cannot abort.
constexpr size_t kMostInFlight = 32;
constexpr int kMostIssuesInARow = 16;

void SetDrain(LaunchState& state, LaunchState::Drain drain) {
  const MutexLock lock(state.mutex);
  if (state.drain != LaunchState::Drain::kDone) state.drain = drain;
  state.drain_since = SteadyNow();
  state.changed.NotifyAll();
}

class Launcher final : public Queue {
 public:
  Launcher(std::shared_ptr<LaunchState> state, const LaunchOptions& options)
      : state_(std::move(state)), options_(options), gpu_(options.gpu) {}
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  ~Launcher() {
    {
      // On a thread of its own, since nothing must keep the abort from ending the kernels.
      const std::jthread reporter([this] { ReportDraining().IgnoreError(); });
      comm_.reset();
    }
    if (stream_ != nullptr) gpu_.Synchronize(stream()).IgnoreError();
  }

  // Returns with the error that ends it.
  absl::Status Run() {
    RETURN_IF_ERROR(Annotate(Connect(), "setting NCCL up"));
    for (int64_t number = 0;; ++number) {
      ASSIGN_OR_RETURN(PendingOp* const op, AwaitOp(number, [this](const PendingOp&) {
                         return in_flight_.size() < kMostInFlight;
                       }));
      RETURN_IF_ERROR(LaunchInTurn(number, *op));
    }
  }

  // An abort ends the kernels at once, and then takes half a second to return. So the driver is to
  // say how the stream drains. If it cannot, the end of the abort does.
  absl::Status ReportDraining() {
    using enum LaunchState::Drain;
    if (in_flight_.empty()) {
      SetDrain(*state_, kDone);
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(in_flight_.back().end, gpu_.Record(stream()));
    ASSIGN_OR_RETURN(const Gpu::Stream watcher, gpu_.NewStream());
    const auto tell = [&](LaunchState::Drain drain) {
      return gpu_.Notify([state = state_, drain] { SetDrain(*state, drain); }, watcher.get());
    };
    for (const InFlight& op : in_flight_) {
      RETURN_IF_ERROR(tell(kInputs));
      RETURN_IF_ERROR(op.ready.Order(gpu_, watcher.get()));
      RETURN_IF_ERROR(tell(kKernels));
      RETURN_IF_ERROR(gpu_.WaitFor(op.end, watcher.get()));
    }
    // NCCL's own thread may have a kernel yet to launch.
    return issuing_ ? absl::OkStatus() : tell(kDone);
  }

  Gpu& gpu() const override { return gpu_; }
  void* stream() const override { return stream_.get(); }
  int rank() const override { return options_.rank; }

  absl::Status Issue(std::span<const Call> calls) override {
    std::vector<Call> needed;
    std::ranges::copy_if(calls, std::back_inserter(needed), &Call::count);
    if (needed.empty()) return absl::OkStatus();
    if (++issues_ % kMostIssuesInARow == 0) RETURN_IF_ERROR(AwaitStream());
    issuing_ = true;
    RETURN_IF_ERROR(comm_->Issue(needed, stream()));
    RETURN_IF_ERROR(Await([this] { return comm_->Poll(); }));
    issuing_ = false;
    return absl::OkStatus();
  }

  absl::StatusOr<MutableBytes> Scratch() override {
    const size_t bytes = SliceBytes(OpKind::kAllToAll, true);
    if (scratch_ == nullptr) {
      ASSIGN_OR_RETURN(scratch_, gpu_.Borrow(Gpu::Place::kDevice, bytes));
    }
    return MutableBytes(scratch_.get(), bytes);
  }

  // Freeing would wait for the device, so outgrown memory stays.
  absl::StatusOr<std::byte*> Spare(size_t bytes) override {
    if (spares_.empty() || bytes > spare_bytes_) {
      spare_bytes_ = std::max({bytes, 2 * spare_bytes_, size_t{1}});
      ASSIGN_OR_RETURN(spares_.emplace_back(), gpu_.Allocate(spare_bytes_));
    }
    return spares_.back().get();
  }

  int64_t* counter() const override { return reinterpret_cast<int64_t*>(counter_.get()); }

 private:
  struct InFlight {
    Readiness ready;
    Gpu::Event end = {};  // Null while it is being launched.
  };

  absl::Status Connect() {
    RETURN_IF_ERROR(gpu_.MakeCurrent());
    RETURN_IF_ERROR(gpu_.LoadKernels());
    ASSIGN_OR_RETURN(stream_, gpu_.NewStream());
    ASSIGN_OR_RETURN(counter_, gpu_.Borrow(Gpu::Place::kDevice, sizeof(int64_t)));
    if (options_.size > 1) {
      ASSIGN_OR_RETURN(const UniqueId id, AwaitId());
      ASSIGN_OR_RETURN(comm_, options_.nccl.Join(id, options_.rank, options_.size));
      RETURN_IF_ERROR(Await([this] { return comm_->Poll(); }));
    }
    const MutexLock lock(state_->mutex);
    state_->connected = true;
    state_->changed.NotifyAll();
    return absl::OkStatus();
  }

  absl::StatusOr<UniqueId> AwaitId() {
    const MutexLock lock(state_->mutex);
    while (!state_->id.has_value()) {
      if (state_->stop) return Error(kAborted, "aborted");
      state_->changed.Wait(state_->mutex);
    }
    return *state_->id;
  }

  // `condition` is called with the lock held.
  absl::StatusOr<PendingOp*> AwaitOp(int64_t number,
                                     absl::FunctionRef<bool(const PendingOp&)> condition) {
    for (const Pacer pacer;;) {
      RETURN_IF_ERROR(CollectEnded());
      const absl::Duration pause = in_flight_.empty() ? absl::InfiniteDuration() : pacer.Next();
      if (pause == absl::ZeroDuration()) sched_yield();
      const MutexLock lock(state_->mutex);
      if (state_->stop) return Error(kAborted, "aborted");
      const auto op = state_->ops.find(number);
      if (op != state_->ops.end() && condition(op->second)) return &op->second;
      state_->changed.Wait(state_->mutex, SteadyNow() + pause);
    }
  }

  absl::Status LaunchInTurn(int64_t number, PendingOp& op) {
    Sequencer& sequencer = *options_.sequencer;
    const Task& task = op.pending->task;
    if (op.place.has_value()) {
      RETURN_IF_ERROR(Await([&] { return !aborting() && sequencer.MayLaunch(*op.place); }));
      // The two ends see no descriptor of each other's, so they always cut.
      RETURN_IF_ERROR(Enqueue(op, {}, {.cut = true}));
      sequencer.OnLaunched(*op.place);
      return absl::OkStatus();
    }
    const uint64_t fingerprint = Descriptor::Of(task.operation, task.operands, 0).Fingerprint();
    const bool predicted = options_.predicts && predictor_.Observe(fingerprint);
    if (!predicted || !op.may_go_early) {
      const auto matches = [](const PendingOp& own) { return !own.descriptors.empty(); };
      RETURN_IF_ERROR(AwaitOp(number, matches).status());
    }
    RETURN_IF_ERROR(AwaitTurn(op));
    RETURN_IF_ERROR(Await([&] { return !aborting() && sequencer.MayLaunchCollective(); }));
    if (predicted) {
      RETURN_IF_ERROR(Enqueue(op, {}, {.contiguous = true}));
    } else {
      const bool cut = Slices(task, options_.size, true).Wanted(op.descriptors);
      const bool contiguous = !cut && std::ranges::none_of(op.descriptors, &Descriptor::scattered);
      if (contiguous && IsOneCall(op.descriptors)) predictor_.Allow(fingerprint);
      RETURN_IF_ERROR(Enqueue(op, op.descriptors, {cut, contiguous}));
    }
    sequencer.OnLaunchedCollective();
    if (op.turn != nullptr) op.turn->Pass();
    return absl::OkStatus();
  }

  absl::Status AwaitTurn(PendingOp& op) {
    if (op.turn == nullptr || op.turn->due()) return absl::OkStatus();
    const auto excuse_until = [&](absl::Time time) {
      const MutexLock lock(state_->mutex);
      op.excused_until = time;
      state_->changed.NotifyAll();
    };
    excuse_until(absl::InfiniteFuture());
    absl::Status status = Await([&] { return op.turn->due(); });
    excuse_until(SteadyNow());
    return status;
  }

  struct Form {
    bool cut = false;
    bool contiguous = false;
  };

  absl::Status Enqueue(PendingOp& op, std::span<const Descriptor> descriptors, Form form) {
    Task& task = op.pending->task;
    const auto run = [&](const Operands& operands) {
      RETURN_IF_ERROR(Start({*this, task.operation, operands, descriptors, form.contiguous}));
      return task.stager != nullptr ? AwaitStream() : absl::OkStatus();
    };
    issues_ = 0;
    in_flight_.push_back({task.ready});
    RETURN_IF_ERROR(task.ready.Order(gpu_, stream()));
    RETURN_IF_ERROR(Slices(task, options_.size, true).Run(form.cut, absl::InfiniteFuture(), run));
    ASSIGN_OR_RETURN(const Gpu::Event end, gpu_.Record(stream()));
    in_flight_.back().end = end;

    std::weak_ptr<std::atomic<std::shared_ptr<void>>> releasable;
    if (task.operation.stream_ordered) {
      releasable = op.held = std::make_shared<std::atomic<std::shared_ptr<void>>>(
          std::move(task.operation.keep_alive));
    }
    op.pending->promise.Launch([gpu = &gpu_, end, releasable](void* other) {
      RETURN_IF_ERROR(gpu->WaitFor(end, other));
      if (const auto held = releasable.lock()) held->store(nullptr);
      return absl::OkStatus();
    });
    return absl::OkStatus();
  }

  absl::Status Start(const Launch& launch) {
    if (options_.size == 1) return LaunchAlone(launch.operation, launch.operands, gpu_, stream());
    return IsReduction(launch.operation.kind) ? LaunchReduction(launch) : LaunchMove(launch);
  }

  bool aborting() const { return *options_.aborts_running > 0; }

  absl::Status AwaitStream() {
    ASSIGN_OR_RETURN(const Gpu::Event end, gpu_.Record(stream()));
    return Await([&] { return gpu_.HasHappened(end); });
  }

  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> condition) {
    for (const Pacer pacer;; pacer.Pause()) {
      ASSIGN_OR_RETURN(const bool holds, condition());
      if (holds) return absl::OkStatus();
      RETURN_IF_ERROR(CollectEnded());
      const MutexLock lock(state_->mutex);
      if (state_->stop) return Error(kAborted, "aborted");
    }
  }

  // A kernel also ends when NCCL gives up on it, so errors are asked for after the events.
  absl::Status CollectEnded() {
    int64_t ended = 0;
    for (; !in_flight_.empty() && in_flight_.front().end != nullptr; ++ended) {
      ASSIGN_OR_RETURN(const bool happened, gpu_.HasHappened(in_flight_.front().end));
      if (!happened) break;
      in_flight_.pop_front();
    }
    if (comm_ != nullptr) RETURN_IF_ERROR(comm_->Poll().status());
    if (ended == 0) return absl::OkStatus();
    const MutexLock lock(state_->mutex);
    state_->completed += ended;
    state_->changed.NotifyAll();
    return absl::OkStatus();
  }

  const std::shared_ptr<LaunchState> state_;
  const LaunchOptions options_;
  Gpu& gpu_;

  Gpu::Stream stream_;
  Gpu::Memory scratch_;
  Gpu::Memory counter_;
  std::vector<Gpu::Memory> spares_;
  size_t spare_bytes_ = 0;      // Of the last.
  std::unique_ptr<Comm> comm_;  // Null in a group of one.
  Predictor predictor_;
  std::deque<InFlight> in_flight_;
  int issues_ = 0;  // For the operation that is being launched.
  bool issuing_ = false;
};

}  // namespace

void RunLaunchThread(const std::shared_ptr<LaunchState>& state, const LaunchOptions& options) {
  {
    Launcher launcher(state, options);
    absl::Status error = launcher.Run();
    {
      // The error has to be on record before the abort lets the kernels end.
      const MutexLock lock(state->mutex);
      state->error = std::move(error);
      state->changed.NotifyAll();
      while (!state->stop) state->changed.Wait(state->mutex);
    }
  }
  const MutexLock lock(state->mutex);
  state->drain = LaunchState::Drain::kDone;
  state->ended = true;
  state->changed.NotifyAll();
}

}  // namespace stayline::nccl
