#include "protocol/membership.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/suspects.h"

namespace stayline::protocol {
namespace {

constexpr int kFreeFailures = 3;
constexpr absl::Duration kTimeToTakeNote = absl::Seconds(1);

// What the lighthouse may learn from `error`, with which `quorum` has ended here.
std::optional<FailureReport> FailureIn(const Quorum& quorum, const absl::Status& error,
                                       const absl::Status& interruption) {
  const auto names = [&](const absl::Status& status, Suspicion suspicion) {
    std::vector<ReplicaName> suspects;
    for (const Rank rank : Suspects(status, suspicion)) {
      if (rank >= 0 && rank < std::ssize(quorum.members)) {
        suspects.push_back(quorum.members[rank].name);
      }
    }
    return suspects;
  };
  FailureReport failure = {quorum.id, names(error, Suspicion::kUnreachable),
                           names(error, Suspicion::kLate), names(interruption, Suspicion::kDead)};
  const absl::StatusCode code = error.code();
  if (code != kPeerLost && code != kDeadline && code != kCorrupt && failure.dead.empty()) return {};
  return failure;
}

}  // namespace

void Membership::OnConnected() {
  if (!rules_.dismissal().ok()) return;
  streaming_ = true;
  for (Upward& message : rules_.OnConnected()) Send(std::move(message));
}

void Membership::OnMessage(const Downward& message, absl::Time now) {
  if (const auto* welcome = std::get_if<Welcome>(&message)) {
    if (welcome_.has_value()) {
      sequence_.Log(LogLevel::kInfo, name(), " has reached the lighthouse again");
    }
    welcome_ = *welcome;
    outage_ = absl::OkStatus();
  }
  if (std::holds_alternative<Progress>(message)) progress_heard_at_ = now;
  if (std::holds_alternative<Drain>(message)) {
    sequence_.Log(LogLevel::kInfo, name(),
                  " is being drained, and leaves at the next step boundary");
  }
  for (Upward& reply : rules_.OnMessage(message)) Send(std::move(reply));
  was_offered_ |= std::holds_alternative<Offer>(message);
  // The program will end with status 0, and may say nothing.
  if (std::holds_alternative<Finished>(message) && !was_offered_) {
    sequence_.Log(LogLevel::kWarning, name(), " will not train: ", rules_.dismissal().message());
  }
  LeaveIfFree();
  if (rules_.slot().has_value() && !rules_.revocation().ok()) {
    sequence_.effects().interruption = {quorum().id,
                                        Error(kAborted, rules_.revocation().message())};
  }
}

void Membership::OnDisconnected(const absl::Status& reason) {
  streaming_ = false;
  if (!rules_.dismissal().ok()) return;
  if (welcome_.has_value() && outage_.ok()) {
    sequence_.Log(LogLevel::kWarning, name(), " ", reason.message(), "; it will keep trying");
  }
  outage_ = reason;
  rules_.OnDisconnected();
}

void Membership::OnRequest(const Request& request) {
  using enum Request::Kind;
  if (request.kind == kShrinkOnly || request.kind == kAllowJoiners) {
    const bool shrink_only = request.kind == kShrinkOnly;
    if (rules_.MakeHeartbeat().shrink_only == shrink_only) return;
    rules_.SetShrinkOnly(shrink_only);
    return Send(rules_.MakeHeartbeat());
  }
  // It leaves like any other, so the last holder still saves if its GPU lets it.
  const bool gpu = request.kind == kGpuFailed;
  rules_.Resign(gpu ? Annotate(request.reason, name(), " has stopped") : request.reason);
  Send(rules_.RequestLeave());
  LeaveIfFree();
  if (gpu && rules_.slot().has_value()) {
    sequence_.effects().interruption = {quorum().id, Error(kAborted, request.reason.message())};
  }
}

void Membership::OnInterruption(QuorumId quorum, const absl::Status& reason) {
  if (rules_.IsIn(quorum)) interruption_.Update(reason);
}

void Membership::OnLoss(const absl::Status& loss) {
  rules_.Resign(loss);
  Leave(false);
}

void Membership::Send(Upward message) {
  if (!streaming_ && !std::holds_alternative<protocol::Leave>(message)) return;
  sequence_.effects().messages.push_back(std::move(message));
}

absl::Duration Membership::heartbeat_timeout() const {
  return kHeartbeatsPerTimeout * welcome_.value_or(Welcome()).heartbeat_interval;
}

std::string Membership::WhyNoQuorum() const {
  if (!outage_.ok()) return std::string(outage_.message());
  const std::string& reason = rules_.waiting().reason;
  return reason.empty() ? "the lighthouse has not answered" : reason;
}

absl::Status Membership::CheckSlot(const Intent& intent) const {
  RETURN_IF_ERROR(rules_.CheckSlot(intent));
  return interruption_;
}

void Membership::ExitQuorum(const absl::Status& reason) {
  sequence_.Do(action::Disconnect{});
  if (!rules_.slot().has_value()) return;
  lost_peer_ |= !reason.ok() && quorum().members.size() > 1;
  rules_.ExitQuorum(std::string(reason.message()),
                    FailureIn(quorum(), reason, std::exchange(interruption_, absl::OkStatus())));
  LeaveIfFree();
}

void Membership::Withdraw(const absl::Status& reason) {
  ExitQuorum(reason);
  Send(rules_.StopAsking());
}

void Membership::CountAttempt(bool succeeded) {
  failures_in_a_row_ = succeeded ? 0 : failures_in_a_row_ + 1;
  backed_off_ = false;
}

// Once for each failure. Replicas that slept again after each timeout might never all ask at once.
void Membership::BackOff(const Then<>& then) {
  if (failures_in_a_row_ <= kFreeFailures || std::exchange(backed_off_, true)) return then();
  const int doublings = std::min(failures_in_a_row_ - kFreeFailures, 9);
  sequence_.SleepUntil(sequence_.now() + absl::Milliseconds(1 << doublings), then);
}

void Membership::AwaitWelcome(absl::Duration timeout, const Then<absl::Status>& then) {
  Await([this] { return welcome_.has_value() || !rules_.dismissal().ok(); },
        [deadline = sequence_.now() + timeout] { return deadline; },
        [this, timeout, then](bool answered) {
          if (!answered) {
            return then(Error(kPeerLost,
                              outage_.ok() ? "the lighthouse does not answer" : outage_.message(),
                              " (tried for ", absl::FormatDuration(timeout), ")"));
          }
          // That the replica is done is for StartStep to say, where programs expect it.
          then(ExitCode(rules_.dismissal()) == 1 ? rules_.dismissal() : absl::OkStatus());
        });
}

void Membership::AwaitChange(absl::Duration timeout, const Then<absl::Status>& then) {
  Await([this] { return rules_.change_is_due(); },
        [deadline = sequence_.now() + timeout] { return deadline; },
        [timeout, then](bool due) {
          then(due ? absl::OkStatus()
                   : Error(kDeadline, "the membership did not change within ",
                           absl::FormatDuration(timeout)));
        });
}

void Membership::AwaitTurnToSave(bool finishing, const Then<bool>& then) {
  if (!rules_.dismissal().ok()) return then(rules_.must_save());
  if (!finishing && !rules_.must_save()) return then(false);
  Send(rules_.HandOver(finishing));
  // A lighthouse that keeps this replica waiting says so with each heartbeat.
  Await([this] { return !streaming_ || !rules_.awaits_handover(); },
        [this, begun = sequence_.now()] {
          return std::max(begun, progress_heard_at_) + heartbeat_timeout();
        },
        [this, then](bool /*answered*/) {
          then(rules_.dismissal().ok() ? !rules_.released_by().has_value() : rules_.must_save());
        });
}

void Membership::AnnounceStop(Step step, QuorumId quorum, const absl::Status& reason) {
  sequence_.Do(action::Record{{.kind = Event::Kind::kStop,
                               .step = step,
                               .quorum = quorum,
                               .reason = std::string(reason.message())}});
  rules_.Stop(reason);
}

void Membership::Depart(bool finished, const Then<absl::Status>& then) {
  rules_.ExitQuorum("");
  Leave(finished);
  // The lighthouse answers a Leave by ending the stream.
  Await([this] { return !streaming_; },
        [deadline = sequence_.now() + kTimeToTakeNote] { return deadline; },
        [this, then](bool /*ended*/) {
          streaming_ = false;
          departed_ = true;
          then(rules_.dismissal());
        });
}

void Membership::Await(const std::function<bool()>& done,
                       const std::function<absl::Time()>& deadline, const Then<bool>& then) {
  if (done() || sequence_.now() >= deadline()) return then(done());
  sequence_.Wait(deadline(), [this, done, deadline, then] { Await(done, deadline, then); });
}

void Membership::LeaveIfFree() {
  if (rules_.leaving() && !rules_.slot().has_value() && !rules_.must_save()) Leave(false);
}

void Membership::Leave(bool finished) {
  if (!rules_.dismissal().ok()) return;
  Send(rules_.MakeHeartbeat());  // So that the lighthouse knows how far this replica got.
  Send(rules_.Depart(finished));
}

}  // namespace stayline::protocol
