// The ProcessGroup inside ProcessGroupWrapper and ProcessGroupBaby. Thread-safe.

#ifndef STAYLINE_WRAPPERS_REBUILDER_H_
#define STAYLINE_WRAPPERS_REBUILDER_H_

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "backends/host/connector.h"
#include "base/mutex.h"
#include "group/communicator.h"
#include "group/device_claim.h"
#include "stayline/process_group.h"
#include "wrappers/linger.h"

namespace stayline {

// A group that is one communicator after another: all that Wrapper and Baby have in common.
class Rebuilder final : public ProcessGroup {
 public:
  using Opener = std::function<absl::StatusOr<std::unique_ptr<Communicator>>(
      host::Configuration, const host::SocketObserver&)>;

  // When a communicator that has not failed is closed or replaced, its last messages get
  // the `abort_timeout` to reach their receivers.
  Rebuilder(std::string handle, const BackendOptions& options, std::shared_ptr<DeviceClaim> claim,
            Opener open);
  ~Rebuilder() override;

  std::string handle() const override { return handle_; }
  absl::Status Configure(const ConfigureOptions& options) override;
  absl::Status UseGpu(int index) override { return claim_->Take(index).status(); }
  std::optional<int> nccl_gpu() const override;
  Work Submit(Operation operation) override;
  void Abort(const std::string& reason) override;
  absl::Status status() const override;
  std::string FlightRecord() const override;
  Rank rank() const override;
  int size() const override;

 private:
  // Ends the present communicator, and waits until all of its operations have ended too. From here
  // on Abort stops `cancel`.
  void Retire(const std::stop_source& cancel, const std::string& reason);
  // Retires it, and then waits up to `timeout` for its last messages, unless `cancel` is stopped.
  void Close(const std::stop_source& cancel, const std::string& reason, absl::Duration timeout);

  const std::string handle_;
  const BackendKind backend_;
  const std::shared_ptr<DeviceClaim> claim_;
  const Opener open_;
  const absl::Duration linger_timeout_;
  Mutex configuring_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::shared_ptr<Linger> linger_;  // For Configure, under `configuring_`, and for the destructor.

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

}  // namespace stayline

#endif  // STAYLINE_WRAPPERS_REBUILDER_H_
