#include "manager/membership.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "protocol/checks.h"

namespace stayline {
namespace {

// A wait that outlasts this is explained in the log, and again whenever its reason has changed.
constexpr absl::Duration kExplainEvery = absl::Seconds(1);

constexpr absl::Duration kFarewellTime = absl::Seconds(1);

}  // namespace

Membership::Membership(protocol::Hello identity, int max_vetoes, absl::Duration timeout,
                       std::unique_ptr<client::Link> link)
    : name_(identity.replica.text),
      timeout_(timeout),
      rules_(std::move(identity), max_vetoes),
      link_(std::move(link)) {}

void Membership::Start(Observer& observer) {
  observer_ = &observer;
  if (link_ != nullptr) link_->Start(*this);
}

void Membership::Stop() {
  {
    const MutexLock lock(mutex_);
    rules_.ExitQuorum("its program ended");
    DepartLocked(false);
    AwaitFarewell();
  }
  link_.reset();
}

absl::StatusOr<absl::Duration> Membership::AwaitWelcome(absl::Duration timeout) {
  const absl::Time deadline = SteadyNow() + timeout;
  const MutexLock lock(mutex_);
  while (!welcome_.has_value() && rules_.dismissal().ok()) {
    if (changed_.Wait(mutex_, deadline)) continue;
    return Error(kPeerLost, outage_.ok() ? "the lighthouse does not answer" : outage_.message(),
                 " (tried for ", absl::FormatDuration(timeout), ")");
  }
  // That the replica is done is for StartStep to say, where programs expect it.
  if (ExitCode(rules_.dismissal()) == 1) return rules_.dismissal();
  return welcome_.value_or(protocol::Welcome()).heartbeat_interval;
}

absl::Status Membership::Describe(protocol::Layout layout, std::vector<protocol::Handles> shards) {
  RETURN_IF_ERROR(protocol::CheckSize(layout));
  const MutexLock lock(mutex_);
  Send(rules_.Describe(std::move(layout), std::move(shards)));
  return absl::OkStatus();
}

absl::StatusOr<protocol::QuorumSlot> Membership::AwaitQuorum(const protocol::Intent& intent,
                                                             absl::Time& deadline) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(rules_.dismissal());
  if (!rules_.leaving()) Send(rules_.Ask(intent));
  std::string explained;
  absl::Time explain_at = SteadyNow() + kExplainEvery;
  while (!rules_.slot().has_value()) {
    RETURN_IF_ERROR(rules_.dismissal());
    if (rules_.leaving()) {
      Send(rules_.StopAsking());
      return Error(kLeft, "this replica is leaving");
    }
    RETURN_IF_ERROR(rules_.declined());
    const bool standby = rules_.waiting().standby;
    const bool woken = changed_.Wait(mutex_, standby ? explain_at : std::min(deadline, explain_at));
    if (standby) deadline = SteadyNow() + timeout_;
    deadline = std::max(deadline, progress_heard_at_ + timeout_);
    if (woken) continue;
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
  return *rules_.slot();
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

void Membership::ExitQuorum(const std::string& reason,
                            std::optional<protocol::FailureReport> failure) {
  const MutexLock lock(mutex_);
  rules_.ExitQuorum(reason, std::move(failure));
  DepartIfFree();
}

void Membership::Withdraw() {
  const MutexLock lock(mutex_);
  Send(rules_.StopAsking());
}

void Membership::RequestLeave() {
  const MutexLock lock(mutex_);
  Send(rules_.RequestLeave());
  changed_.NotifyAll();
  DepartIfFree();
}

void Membership::SetShrinkOnly(bool shrink_only) {
  const MutexLock lock(mutex_);
  if (rules_.MakeHeartbeat().shrink_only == shrink_only) return;
  rules_.SetShrinkOnly(shrink_only);
  Send(rules_.MakeHeartbeat());
}

bool Membership::AwaitTurnToSave(bool finishing) {
  const MutexLock lock(mutex_);
  if (!rules_.dismissal().ok()) return rules_.must_save();
  if (!finishing && !rules_.must_save()) return false;
  Send(rules_.HandOver(finishing));
  // A lighthouse that keeps this replica waiting says so with each heartbeat.
  const absl::Time begun = SteadyNow();
  const absl::Duration silence = protocol::kHeartbeatsPerTimeout * welcome_->heartbeat_interval;
  while (streaming_ && rules_.awaits_handover() &&
         changed_.Wait(mutex_, std::max(begun, progress_heard_at_) + silence)) {
  }
  return rules_.dismissal().ok() ? !rules_.released_by().has_value() : rules_.must_save();
}

void Membership::ReportSave(bool done) {
  const MutexLock lock(mutex_);
  Send(rules_.OnSave(done));
}

void Membership::Resign(const absl::Status& error) {
  const MutexLock lock(mutex_);
  rules_.Resign(error);
  DepartLocked(false);
}

absl::Status Membership::Depart(bool finished) {
  const MutexLock lock(mutex_);
  rules_.ExitQuorum("");
  DepartLocked(finished);
  AwaitFarewell();
  return rules_.dismissal();
}

void Membership::OnConnected() {
  const MutexLock lock(mutex_);
  if (!rules_.dismissal().ok()) return;
  streaming_ = true;
  for (protocol::Upward& message : rules_.OnConnected()) Send(std::move(message));
}

void Membership::OnMessage(const protocol::Downward& message) {
  if (std::holds_alternative<protocol::Kill>(message)) observer_->OnKill();
  if (std::holds_alternative<protocol::Progress>(message)) observer_->OnProgress();
  QuorumId quorum;
  absl::Status revocation;
  {
    const MutexLock lock(mutex_);
    if (const auto* welcome = std::get_if<protocol::Welcome>(&message)) {
      if (welcome_.has_value()) LogInfo(name_, " has reached the lighthouse again");
      welcome_ = *welcome;
      outage_ = absl::OkStatus();
    }
    if (std::holds_alternative<protocol::Progress>(message)) progress_heard_at_ = SteadyNow();
    if (std::holds_alternative<protocol::Drain>(message)) {
      LogInfo(name_, " is being drained, and leaves at the next step boundary");
    }
    for (protocol::Upward& reply : rules_.OnMessage(message)) Send(std::move(reply));
    // The program will end with status 0, and may say nothing.
    if (std::holds_alternative<protocol::Finished>(message) && !welcome_.has_value()) {
      LogWarning(name_, " will not train: ", rules_.dismissal().message());
    }
    DepartIfFree();
    if (rules_.slot().has_value()) {
      quorum = rules_.slot()->quorum->id;
      revocation = rules_.revocation();
    }
  }
  changed_.NotifyAll();
  if (!revocation.ok()) observer_->OnRevoked(quorum, revocation);
}

void Membership::OnHeartbeatDue() {
  const MutexLock lock(mutex_);
  Send(rules_.MakeHeartbeat());
}

void Membership::OnDisconnected(const absl::Status& reason) {
  const MutexLock lock(mutex_);
  changed_.NotifyAll();
  if (!std::exchange(streaming_, false) || !rules_.dismissal().ok()) return;
  if (welcome_.has_value() && outage_.ok())
    LogWarning(name_, " ", reason.message(), "; it will keep trying");
  outage_ = reason;
  rules_.OnDisconnected();
}

void Membership::Send(protocol::Upward message) {
  if (streaming_) link_->Send(std::move(message));
}

void Membership::DepartIfFree() {
  if (rules_.leaving() && !rules_.slot().has_value() && !rules_.must_save()) DepartLocked(false);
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
  const std::string& reason = rules_.waiting().reason;
  return reason.empty() ? "the lighthouse has not answered" : reason;
}

}  // namespace stayline
