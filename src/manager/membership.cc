#include "manager/membership.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/status.h"

namespace stayline {
namespace {

// A wait that outlasts this is explained in the log, and again whenever its reason has changed.
constexpr absl::Duration kExplainEvery = absl::Seconds(1);

constexpr absl::Duration kFarewellTime = absl::Seconds(1);

}  // namespace

Membership::Membership(protocol::Hello identity, protocol::Handles handles,
                       std::unique_ptr<client::Link> link)
    : name_(identity.replica.text),
      rules_(std::move(identity), std::move(handles)),
      link_(std::move(link)) {
  link_->Start(*this);
}

Membership::~Membership() {
  const MutexLock lock(mutex_);
  rules_.Vacate("its program ended");
  DepartLocked(false);
  AwaitFarewell();
}

absl::Status Membership::AwaitWelcome(absl::Duration timeout) {
  const absl::Time deadline = SteadyNow() + timeout;
  const MutexLock lock(mutex_);
  while (!welcomed_ && rules_.dismissal().ok()) {
    if (changed_.Wait(mutex_, deadline)) continue;
    return Error(kPeerLost, outage_.ok() ? "the lighthouse does not answer" : outage_.message(),
                 " (tried for ", absl::FormatDuration(timeout), ")");
  }
  // That the job has finished is for StartStep to say, where programs expect it.
  return rules_.dismissal().code() == kJobFinished ? absl::OkStatus() : rules_.dismissal();
}

void Membership::Describe(protocol::Layout layout) {
  const MutexLock lock(mutex_);
  Send(rules_.Describe(std::move(layout)));
}

absl::StatusOr<Membership::Admission> Membership::AwaitQuorum(const protocol::Intent& intent,
                                                              absl::Time deadline) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(rules_.dismissal());
  revoke_ = {};
  Send(rules_.Ask(intent));
  std::string explained;
  absl::Time explain_at = SteadyNow() + kExplainEvery;
  while (!rules_.seat().has_value()) {
    RETURN_IF_ERROR(rules_.dismissal());
    if (changed_.Wait(mutex_, std::min(deadline, explain_at))) continue;
    if (SteadyNow() >= deadline) {
      const std::string reason = WaitReason();
      Send(rules_.StopAsking());
      return Error(kDeadline, "no quorum formed in time: ", reason);
    }
    if (std::exchange(explained, WaitReason()) != explained) {
      LogInfo(name_, " has no quorum yet: ", explained);
    }
    explain_at = SteadyNow() + kExplainEvery;
  }
  return Admission{.seat = *rules_.seat(), .revoked = revoke_.get_token()};
}

absl::Status Membership::AwaitChange(absl::Duration timeout) {
  const absl::Time deadline = SteadyNow() + timeout;
  const MutexLock lock(mutex_);
  while (!rules_.change_is_due()) {
    if (!changed_.Wait(mutex_, deadline)) {
      return Error(kDeadline, "the membership did not change within ",
                   absl::FormatDuration(timeout));
    }
  }
  return absl::OkStatus();
}

void Membership::Vacate(const std::string& reason) {
  const MutexLock lock(mutex_);
  rules_.Vacate(reason);
  if (rules_.leaving()) DepartLocked(false);
}

void Membership::Withdraw() {
  const MutexLock lock(mutex_);
  Send(rules_.StopAsking());
}

void Membership::RequestLeave() {
  const MutexLock lock(mutex_);
  Send(rules_.RequestLeave());
  changed_.NotifyAll();
  if (!rules_.seat().has_value()) DepartLocked(false);
}

void Membership::Depart(bool finished) {
  const MutexLock lock(mutex_);
  rules_.Vacate("");
  DepartLocked(finished);
  AwaitFarewell();
}

void Membership::OnConnected() {
  const MutexLock lock(mutex_);
  if (!rules_.dismissal().ok()) return;
  streaming_ = true;
  for (protocol::Upward& message : rules_.OnConnected()) Send(std::move(message));
}

void Membership::OnMessage(const protocol::Downward& message) {
  std::stop_source revoke(std::nostopstate);
  {
    const MutexLock lock(mutex_);
    if (std::holds_alternative<protocol::Welcome>(message)) {
      if (welcomed_) LogInfo(name_, " has reached the lighthouse again");
      welcomed_ = true;
      outage_ = absl::OkStatus();
    }
    for (protocol::Upward& reply : rules_.OnMessage(message)) Send(std::move(reply));
    if (rules_.seat().has_value() && !rules_.revocation().ok()) revoke = revoke_;
  }
  changed_.NotifyAll();
  revoke.request_stop();  // Runs callbacks, so not under the lock.
}

void Membership::OnHeartbeatDue() {
  const MutexLock lock(mutex_);
  Send(rules_.MakeHeartbeat());
}

void Membership::OnDisconnected(const absl::Status& reason) {
  const MutexLock lock(mutex_);
  changed_.NotifyAll();
  if (!std::exchange(streaming_, false) || !rules_.dismissal().ok()) return;
  if (welcomed_ && outage_.ok()) LogWarning(name_, " ", reason.message(), "; it will keep trying");
  outage_ = reason;
  rules_.OnDisconnected();
}

void Membership::Send(protocol::Upward message) {
  if (streaming_) link_->Send(std::move(message));
}

void Membership::DepartLocked(bool finished) {
  if (!rules_.dismissal().ok()) return;
  Send(rules_.MakeHeartbeat());  // So that the lighthouse knows how far this replica got.
  Send(rules_.Depart(finished));
  changed_.NotifyAll();
}

void Membership::AwaitFarewell() {
  // The lighthouse answers a Leave by ending the stream.
  const absl::Time deadline = SteadyNow() + kFarewellTime;
  while (streaming_ && changed_.Wait(mutex_, deadline)) {
  }
  streaming_ = false;
}

std::string Membership::WaitReason() const {
  if (!outage_.ok()) return std::string(outage_.message());
  return rules_.wait_reason().empty() ? "the lighthouse has not answered" : rules_.wait_reason();
}

}  // namespace stayline
