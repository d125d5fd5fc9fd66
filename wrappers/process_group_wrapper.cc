#include "stayline/process_group_wrapper.h"

#include <stop_token>
#include <utility>

#include "backends/host/host_backend.h"
#include "base/mutex.h"
#include "base/status.h"
#include "group/alone.h"
#include "group/backend.h"

namespace stayline {
namespace {

class Wrapper final : public ProcessGroupWrapper {
 public:
  explicit Wrapper(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  // Callbacks of pending operations may still call the group, so end them while it is whole.
  ~Wrapper() override { Retire(std::stop_source(), "the group was closed"); }

  std::string handle() const override { return backend_->handle(); }

  absl::Status Configure(const ConfigureOptions& options) override {
    const MutexLock one_at_a_time(configuring_);
    std::stop_source cancel;
    Retire(cancel, "the group is being rebuilt");

    const std::stop_callback forward(options.cancel, [&cancel] { cancel.request_stop(); });
    ConfigureOptions cancellable = options;
    cancellable.cancel = cancel.get_token();
    absl::StatusOr<std::unique_ptr<Communicator>> made = backend_->Connect(cancellable);

    const MutexLock lock(mutex_);
    // An Abort may have come too late to stop Connect, and must still count.
    if (!failed_) error_ = made.status();
    failed_ = !error_.ok();
    if (error_.ok()) {
      communicator_ = *std::move(made);
      rank_ = communicator_->rank();
      size_ = communicator_->size();
    }
    return error_;
  }

  Work Submit(Operation operation) override {
    Communicator* communicator = nullptr;
    {
      const MutexLock lock(mutex_);
      if (!error_.ok()) return Work(Annotate(error_, Name(operation.kind)));
      communicator = communicator_.get();
      if (communicator != nullptr) ++submitting_;
    }
    if (communicator == nullptr) return Work(RunAlone(operation));
    Work work = communicator->Submit(std::move(operation));
    const MutexLock lock(mutex_);
    if (--submitting_ == 0) idle_.NotifyAll();
    return work;
  }

  void Abort(const std::string& reason) override {
    const MutexLock lock(mutex_);
    if (communicator_ != nullptr) {
      communicator_->Abort(reason);
    } else if (!std::exchange(failed_, true)) {
      error_ = Error(kAborted, "aborted: ", reason);
      cancel_.request_stop();
    }
  }

  absl::Status status() const override {
    const MutexLock lock(mutex_);
    return communicator_ != nullptr ? communicator_->status() : error_;
  }

  std::string FlightRecord() const override {
    const MutexLock lock(mutex_);
    return communicator_ != nullptr ? communicator_->FlightRecord() : "";
  }

  Rank rank() const override {
    const MutexLock lock(mutex_);
    return rank_;
  }

  int size() const override {
    const MutexLock lock(mutex_);
    return size_;
  }

 private:
  // Ends the present communicator, and waits until all of its operations have ended too. From here
  // on Abort stops `cancel`.
  void Retire(const std::stop_source& cancel, const std::string& reason) {
    std::unique_ptr<Communicator> old;  // Destroyed after the lock is released: it runs callbacks.
    const MutexLock lock(mutex_);
    old = std::move(communicator_);
    cancel_ = cancel;
    failed_ = false;
    error_ = Error(kAborted, reason);
    if (old != nullptr) old->Abort(reason);
    while (submitting_ > 0) idle_.Wait(mutex_);
  }

  const std::unique_ptr<Backend> backend_;
  Mutex configuring_ ABSL_ACQUIRED_BEFORE(mutex_);

  mutable Mutex mutex_;
  CondVar idle_;
  int submitting_ ABSL_GUARDED_BY(mutex_) = 0;  // Threads inside the communicator's Submit.
  Rank rank_ ABSL_GUARDED_BY(mutex_);
  int size_ ABSL_GUARDED_BY(mutex_) = 1;
  // Without a communicator, `error_` says why; if that is OK too, the group was never configured.
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  bool failed_ ABSL_GUARDED_BY(mutex_) = false;  // `error_` stands until the next Configure.
  std::stop_source cancel_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Communicator> communicator_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::shared_ptr<ProcessGroupWrapper>> ProcessGroupWrapper::Create(
    const BackendOptions& options) {
  if (options.kind != BackendKind::kHost) return Error(kUnsupported, "unknown backend");
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend,
                   host::CreateBackend(options.network, host::Traffic::kAll));
  return std::make_shared<Wrapper>(std::move(backend));
}

}  // namespace stayline
