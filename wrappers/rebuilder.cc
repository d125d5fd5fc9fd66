#include "wrappers/rebuilder.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/status.h"
#include "group/alone.h"

namespace stayline {

Rebuilder::Rebuilder(std::string handle, const BackendOptions& options,
                     std::shared_ptr<DeviceClaim> claim, Opener open)
    : handle_(std::move(handle)),
      backend_(options.kind),
      claim_(std::move(claim)),
      open_(std::move(open)),
      linger_timeout_(options.abort_timeout) {}

// Callbacks of pending operations may still call the group, so end them while it is whole.
Rebuilder::~Rebuilder() { Close(std::stop_source(), "the group was closed", linger_timeout_); }

absl::Status Rebuilder::Configure(const ConfigureOptions& options) {
  const MutexLock one_at_a_time(configuring_);
  std::stop_source cancel;
  const std::stop_callback forward(options.cancel, [&cancel] { cancel.request_stop(); });
  Close(cancel, "the group is being rebuilt", std::min(linger_timeout_, options.timeout));

  ConfigureOptions cancellable = options;
  cancellable.cancel = cancel.get_token();
  absl::StatusOr<std::unique_ptr<Communicator>> made =
      host::Connect(cancellable, handle_, [this](host::Configuration configuration) {
        linger_ = std::make_shared<Linger>(configuration.comm_state->failed());
        return open_(std::move(configuration),
                     [linger = linger_](host::Lane lane, const auto& socket) {
                       if (lane == host::kMessageLane) linger->Add(socket);
                     });
      });

  const MutexLock lock(mutex_);
  // An Abort may have come too late to stop Connect, and must still count.
  if (!failed_) error_ = made.status();
  failed_ = !error_.ok();
  if (error_.ok()) {
    communicator_ = *std::move(made);
    rank_ = communicator_->roster().rank();
    size_ = communicator_->roster().size();
  }
  return error_;
}

std::optional<int> Rebuilder::nccl_gpu() const {
  const Gpu* gpu = backend_ == BackendKind::kNccl ? claim_->gpu() : nullptr;
  return gpu != nullptr ? std::optional(gpu->index()) : std::nullopt;
}

Work Rebuilder::Submit(Operation operation) {
  Communicator* communicator = nullptr;
  {
    const MutexLock lock(mutex_);
    if (!error_.ok()) return Work(Annotate(error_, Name(operation.kind)));
    communicator = communicator_.get();
    if (communicator != nullptr) ++submitting_;
  }
  if (communicator == nullptr) return Work(SubmitAlone(std::move(operation), *claim_));
  Work work = communicator->Submit(std::move(operation), claim_.get());
  const MutexLock lock(mutex_);
  if (--submitting_ == 0) idle_.NotifyAll();
  return work;
}

void Rebuilder::Abort(const std::string& reason) {
  const MutexLock lock(mutex_);
  if (communicator_ != nullptr) {
    communicator_->comm_state().Abort(reason);
  } else if (!std::exchange(failed_, true)) {
    error_ = Error(kAborted, "aborted: ", reason);
    cancel_.request_stop();
  }
}

absl::Status Rebuilder::status() const {
  const MutexLock lock(mutex_);
  return communicator_ != nullptr ? communicator_->comm_state().status() : error_;
}

std::string Rebuilder::FlightRecord() const {
  const MutexLock lock(mutex_);
  return communicator_ != nullptr ? communicator_->comm_state().FlightRecord() : "";
}

Rank Rebuilder::rank() const {
  const MutexLock lock(mutex_);
  return rank_;
}

int Rebuilder::size() const {
  const MutexLock lock(mutex_);
  return size_;
}

void Rebuilder::Close(const std::stop_source& cancel, const std::string& reason,
                      absl::Duration timeout) {
  const std::shared_ptr<Linger> linger = std::move(linger_);
  if (linger != nullptr) linger->BeginClosing();
  Retire(cancel, reason);
  if (linger != nullptr) linger->AwaitDelivery(SteadyNow() + timeout, cancel.get_token());
}

void Rebuilder::Retire(const std::stop_source& cancel, const std::string& reason) {
  std::unique_ptr<Communicator> old;  // Destroyed after the lock is released: it runs callbacks.
  const MutexLock lock(mutex_);
  old = std::move(communicator_);
  cancel_ = cancel;
  failed_ = false;
  error_ = Error(kAborted, reason);
  if (old != nullptr) old->comm_state().Abort(reason);
  while (submitting_ > 0) idle_.Wait(mutex_);
}

}  // namespace stayline
