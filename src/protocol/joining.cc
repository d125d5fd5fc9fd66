#include "protocol/joining.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace stayline::protocol {
namespace {

// A wait that outlasts this is explained in the log, and again whenever its reason has changed.
constexpr absl::Duration kExplainEvery = absl::Seconds(1);

// Whether another quorum might do better.
bool IsTransient(const absl::Status& error) {
  const absl::StatusCode code = error.code();
  return code == kPeerLost || code == kAborted || code == kDeadline || code == kCorrupt;
}

}  // namespace

Joining::Joining(const Parts& parts, absl::Duration timeout, std::function<uint64_t()> draw_nonce)
    : sequence_(parts.sequence),
      rules_(parts.rules),
      membership_(parts.membership),
      voting_(parts.voting),
      saving_(parts.saving),
      restoring_(parts.restoring),
      ending_(parts.ending),
      timeout_(timeout),
      draw_nonce_(std::move(draw_nonce)) {}

void Joining::Join(const Intent& intent, Then<absl::Status> then) {
  intent_ = intent;
  RenewDeadline();
  JoinAgain(std::move(then));
}

void Joining::JoinAgain(Then<absl::Status> then) {
  then_ = std::move(then);
  CheckQuorum();
}

void Joining::CheckQuorum() {
  failure_ = rules_.slot().has_value() ? membership_.CheckSlot(intent_) : absl::OkStatus();
  if (!failure_.ok()) membership_.ExitQuorum(failure_);
  if (!rules_.slot().has_value()) return BeginAttempt();
  if (intent_.read_only() || !rules_.audit_is_due()) return Finish(absl::OkStatus());
  voting_.Audit([this](const absl::Status& audited) {
    RenewDeadline();
    audited.ok() ? CheckQuorum() : Finish(audited);
  });
}

void Joining::BeginAttempt() {
  membership_.BackOff([this] { Ask(restoring_.is_stateless()); });
}

void Joining::ResumeAndAsk() {
  restoring_.ResumeWithNoQuorum([this](const absl::StatusOr<bool>& resumed) {
    if (!resumed.ok()) return Finish(resumed.status());
    if (*resumed) RenewDeadline();
    Ask(false);
  });
}

void Joining::Ask(bool may_resume) {
  const absl::Time now = sequence_.now();
  if (alone_since_.has_value()) {
    deadline_ = std::min(deadline_, now + membership_.heartbeat_timeout());
  }
  if (!failure_.ok() && now >= deadline_ && !rules_.leaving()) {
    return OnNoOffer(
        Error(kDeadline, "the replicas did not connect in time: ", failure_.message()));
  }
  if (!rules_.dismissal().ok()) return OnNoOffer(rules_.dismissal());
  rules_.set_may_resume(may_resume);
  if (!rules_.leaving()) membership_.Send(rules_.Ask(intent_));
  on_standby_ = false;
  explained_.clear();
  explain_at_ = now + kExplainEvery;
  AwaitOffer();
}

// The deadline stays the timeout away while the replica is on standby, or a member heals.
void Joining::AwaitOffer() {
  const absl::Time now = sequence_.now();
  if (std::exchange(on_standby_, rules_.waiting().standby) || on_standby_) {
    deadline_ = now + timeout_;
  }
  deadline_ = std::max(deadline_, membership_.progress_heard_at() + timeout_);
  if (rules_.slot().has_value()) {
    alone_since_.reset();
    return OnSlot();
  }
  if (!rules_.dismissal().ok()) return OnNoOffer(rules_.dismissal());
  if (!rules_.leaving() && !rules_.declined().ok()) {
    return intent_.underway ? Finish(rules_.declined()) : ResumeAndAsk();
  }
  if (rules_.leaving() || now >= deadline_) {
    const absl::Status reason =
        rules_.leaving()
            ? Error(kLeft, "this replica is leaving")
            : Error(kDeadline, "the replicas did not gather in time: ", membership_.WhyNoQuorum(),
                    "; see `stayline status`, or give the Manager a longer timeout");
    membership_.Send(rules_.StopAsking());
    return OnNoOffer(reason);
  }
  if (now >= explain_at_) {
    explain_at_ = now + kExplainEvery;
    if (std::exchange(explained_, membership_.WhyNoQuorum()) != explained_) {
      sequence_.Log(LogLevel::kInfo, rules_.name().text, " is waiting to train: ", explained_);
    }
  }
  sequence_.Wait(std::min(deadline_, explain_at_), [this] { AwaitOffer(); });
}

void Joining::OnNoOffer(const absl::Status& reason) {
  if (intent_.underway) return Finish(reason);
  if (!intent_.read_only()) return GiveUp(reason);
  const absl::Time since = alone_since_.value_or(absl::InfiniteFuture());
  ending_.DecideToGoOnAlone(since, [this, reason](bool alone) {
    if (!alone) return GiveUp(reason);
    if (!alone_since_.has_value()) alone_since_ = sequence_.now();
    rules_.EnterAlone(intent_, draw_nonce_());
    OnSlot();
  });
}

void Joining::GiveUp(const absl::Status& reason) {
  alone_since_.reset();
  const Then<absl::Status> then = std::exchange(then_, nullptr);
  reason.code() == kDeadline ? ending_.StopWaiting(reason, then) : ending_.Retire(then);
}

void Joining::OnSlot() {
  if (intent_.underway) {
    const absl::Status fit = rules_.CheckCanKeep(*intent_.assigned_by);
    if (fit.ok()) return Connect();
    membership_.Withdraw(fit);
    return Finish(fit);
  }
  saving_.AdoptJobFolder();
  restoring_.LookForNewer([this](const absl::StatusOr<bool>& has_newer) {
    has_newer.ok() && !*has_newer ? Connect() : PreferCheckpoint(has_newer);
  });
}

void Joining::PreferCheckpoint(const absl::StatusOr<bool>& has_newer) {
  const std::shared_ptr<const Quorum> quorum = rules_.slot()->quorum;
  membership_.Withdraw(has_newer.ok() ? Error(kAborted, "it first resumes from a checkpoint")
                                      : has_newer.status());
  if (!has_newer.ok()) return Finish(has_newer.status());
  restoring_.Resume(quorum, [this](const absl::StatusOr<bool>& resumed) {
    RenewDeadline();
    resumed.ok() ? CheckQuorum() : Finish(resumed.status());
  });
}

void Joining::Connect() {
  const Quorum& quorum = membership_.quorum();
  if (quorum.lost_step > quorum.version.step) {
    const std::string loss =
        absl::StrCat("the job goes back from step ", quorum.lost_step.value(), " to step ",
                     quorum.version.step.value(), ", as the replicas that held it are gone");
    sequence_.Do(action::Record{EventIn(quorum, Event::Kind::kRollback, loss), true});
  }
  const action::Connect connect = {*rules_.slot(), membership_.heartbeat_timeout()};
  sequence_.Run(connect, [this, &quorum](const result::Done& connected) {
    if (!connected.status.ok()) return OnConnected(connected.status);
    const std::optional<QuorumId>& kept = quorum.intent.assigned_by;
    sequence_.Do(action::Record{
        EventIn(quorum, Event::Kind::kQuorum, kept ? "keeps the step of " + ToString(*kept) : "")});
    if (std::ranges::all_of(quorum.members, &Member::holds)) return OnConnected(absl::OkStatus());
    if (rules_.slot()->self().holds) {
      return sequence_.Run(action::Serve{},
                           [this](const result::Done& serving) { OnConnected(serving.status); });
    }
    restoring_.Heal([this](const absl::Status& healed) {
      if (healed.ok()) RenewDeadline();
      OnConnected(Annotate(healed, "copying the job's state"));
    });
  });
}

void Joining::OnConnected(const absl::Status& connected) {
  if (connected.ok()) return intent_.underway ? Finish(connected) : CheckQuorum();
  membership_.Withdraw(connected);
  if (!IsTransient(connected)) {
    if (intent_.underway) return Finish(connected);
    return ending_.StopWaiting(connected, std::exchange(then_, nullptr));
  }
  sequence_.Log(LogLevel::kInfo, rules_.name().text,
                " could not join the others, and tries again: ", connected.message());
  membership_.CountAttempt(false);
  failure_ = connected;
  BeginAttempt();
}

}  // namespace stayline::protocol
