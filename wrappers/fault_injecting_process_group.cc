#include "stayline/fault_injecting_process_group.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/status.h"
#include "wrappers/forwarding.h"

namespace stayline {
namespace {

class FaultInjecting final : public Forwarding<FaultInjectingProcessGroup> {
 public:
  using Forwarding::Forwarding;

  void Inject(const Fault& fault) override {
    const MutexLock lock(mutex_);
    armed_.push_back(fault);
  }

  int fired() const override {
    const MutexLock lock(mutex_);
    return fired_;
  }

  absl::Status Configure(const ConfigureOptions& options) override {
    {
      const MutexLock lock(mutex_);
      error_ = absl::OkStatus();
      timeout_ = options.timeout;
    }
    EndStalls();
    if (Fire(std::nullopt).has_value()) {
      return Fail(Error(kPeerLost, "configuring ", options.id, ": an injected fault"));
    }
    return Forwarding::Configure(options);
  }

  Work Submit(Operation operation) override {
    if (const std::optional<Fault> fault = Fire(operation.kind)) {
      const absl::Status error = fault->kind == Fault::Kind::kStall
                                     ? Stall(fault->stall, operation.timeout)
                                     : Fail(Error(kPeerLost, "an injected fault"));
      if (!error.ok()) return Work(Annotate(error, Name(operation.kind)));
    }
    return Forwarding::Submit(std::move(operation));
  }

  void Abort(const std::string& reason) override {
    Forwarding::Abort(reason);
    EndStalls();
  }

  absl::Status status() const override {
    const MutexLock lock(mutex_);
    return error_.ok() ? Forwarding::status() : error_;
  }

  std::string FlightRecord() const override {
    const MutexLock lock(mutex_);
    return absl::StrCat(Forwarding::FlightRecord(), error_.message(), error_.ok() ? "" : "\n");
  }

 private:
  // Counts an operation of `kind`, or without one a Configure, and returns the fault that is due.
  std::optional<Fault> Fire(std::optional<OpKind> kind) {
    const MutexLock lock(mutex_);
    auto due = armed_.end();
    for (auto fault = armed_.begin(); fault != armed_.end(); ++fault) {
      const bool applies = fault->kind == Fault::Kind::kFailConfigure
                               ? !kind.has_value()
                               : kind.has_value() && fault->only.value_or(*kind) == *kind;
      if (applies && fault->after-- <= 0 && due == armed_.end()) due = fault;
    }
    if (due == armed_.end()) return std::nullopt;
    const Fault fault = *due;
    armed_.erase(due);
    ++fired_;
    return fault;
  }

  absl::Status Stall(absl::Duration duration, std::optional<absl::Duration> timeout) {
    {
      const MutexLock lock(mutex_);
      timeout = timeout.value_or(timeout_);
      const absl::Time end = SteadyNow() + std::min(duration, *timeout);
      const int64_t before = interruptions_;
      while (interruptions_ == before && Forwarding::status().ok() &&
             interrupted_.Wait(mutex_, end)) {
      }
      RETURN_IF_ERROR(Forwarding::status());
      if (interruptions_ != before) return Error(kAborted, "the group is being rebuilt");
    }
    if (duration < *timeout) return absl::OkStatus();
    return Fail(Error(kDeadline, "timed out after ", absl::FormatDuration(*timeout),
                      " in an injected stall"));
  }

  void EndStalls() {
    const MutexLock lock(mutex_);
    ++interruptions_;
    interrupted_.NotifyAll();
  }

  absl::Status Fail(const absl::Status& error) {
    {
      const MutexLock lock(mutex_);
      if (Forwarding::status().ok()) error_.Update(error);
    }
    Abort(std::string(error.message()));
    return error;
  }

  mutable Mutex mutex_;
  CondVar interrupted_;
  std::vector<Fault> armed_ ABSL_GUARDED_BY(mutex_);
  int fired_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t interruptions_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration timeout_ ABSL_GUARDED_BY(mutex_) = kDefaultTimeout;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<FaultInjectingProcessGroup> FaultInjectingProcessGroup::Create(
    std::shared_ptr<ProcessGroup> inner) {
  return std::make_shared<FaultInjecting>(std::move(inner));
}

}  // namespace stayline
