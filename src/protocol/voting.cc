#include "protocol/voting.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace stayline::protocol {
namespace {

constexpr const char* kIfStatesDiffer =
    "Unless a machine is faulty, the replicas do not compute the same update: register all that "
    "it depends on, random generators too; change state on all replicas alike, and no parameter "
    "in a forward pass, as Embedding's max_norm does; use one script and one kind of device; and "
    "register what is each replica's own with register_local, or in C++ as kCopied";
constexpr const char* kIfNotFinite =
    "Look at that step's samples and at the learning rate. A program that scales its loss must "
    "register its GradScaler, or else clear its gradients before the vote; in C++ it must reduce "
    "them with Submit";

}  // namespace

void Voting::Vote(const Intent& intent, call::Commit own, bool trial, Then<Verdict> then) {
  intent_ = intent;
  step_ = rules_.version()->step;
  own_ = std::move(own);
  own_.evidence.tally.resize(tally_size_);
  counts_as_attempt_ = !trial;
  then_ = std::move(then);
  // A shard's hooks may run collectives, so after an error on one, none calls them.
  const AuditWindow window = rules_.audit_window(intent);
  window.size > 0 && own_.error.ok() ? Hash(window) : CastBallot();
}

void Voting::Audit(const Then<absl::Status>& then) {
  Vote({.kind = StepKind::kAudit}, {}, false, [then](const Verdict& verdict) {
    then(IsMisuse(verdict.outcome.reason) ? verdict.outcome.reason : absl::OkStatus());
  });
}

void Voting::VoteNo(const Intent& intent, const absl::Status& loss, Then<Verdict> then) {
  Vote(intent, {loss, {.choice = Choice::kFailed}}, false, std::move(then));
}

void Voting::Hash(const std::optional<AuditWindow>& window) {
  if (!window.has_value()) own_.evidence.scope = AuditScope::kWhole;
  sequence_.Run(action::HashState{window}, [this](const result::Digest& hashed) {
    Evidence& evidence = own_.evidence;
    evidence.digest = hashed.digest;
    if (evidence.scope != AuditScope::kWhole) evidence.affordable_kib = hashed.affordable_kib;
    own_.error = hashed.status;
    if (!own_.error.ok()) evidence.choice = IsMisuse(own_.error) ? Choice::kVeto : Choice::kFailed;
    CastBallot();
  });
}

void Voting::CastBallot() {
  if (at_fault()) rules_.CountVeto(intent_, own_.error);
  // A member that failed still votes, so that all learn why. After a timeout, though, the vote
  // would only wait for the same peer again. And the others keep the step only if a ballot is
  // missing, so one that is left out casts none.
  if (own_.error.code() == kDeadline || (!own_.error.ok() && rules_.is_left_out())) {
    return OnCounted({.outcome = {.reason = own_.error}});
  }
  sequence_.Run(action::ExchangeBallots{rules_.Vote(intent_, own_.evidence), own_.evidence.tally},
                [this](const result::Ballots& exchanged) { OnBallots(exchanged); });
}

// This replica's own error says the most, unless it may be the mere effect of another's.
void Voting::OnBallots(const result::Ballots& exchanged) {
  const absl::Status& error = own_.error;
  const bool may_be_effect = !at_fault() && !IsMisuse(error);
  if (!exchanged.status.ok()) {
    // A timeout names the late, and says that this is no loss which another quorum would cure.
    const bool better = error.ok() || (may_be_effect && exchanged.status.code() == kDeadline);
    return OnCounted({.outcome = {.reason = better ? exchanged.status : error}});
  }
  Verdict verdict = rules_.OnBallots(exchanged.ballots);
  if (verdict.outcome.committed) {
    verdict.outcome.tally = exchanged.tally;
    if (intent_.kind == StepKind::kTrain) timing_.OnCommit(exchanged.ballots, rules_.slot()->rank);
  }
  if (!error.ok() && !(may_be_effect && verdict.outcome.vetoed)) verdict.outcome.reason = error;
  OnCounted(std::move(verdict));
}

void Voting::OnCounted(Verdict verdict) {
  const QuorumId quorum = membership_.quorum().id;
  if (std::exchange(last_voted_in_, quorum) != quorum) sequence_.Do(action::EndHealing{});
  if (verdict.finding == Verdict::Finding::kNeedsAudit) return Hash(std::nullopt);
  if (!verdict.states_differ()) return Conclude(std::move(verdict));
  sequence_.Run(action::CompareState{}, [this, verdict](const result::Done& compared) {
    Verdict explained = verdict;
    absl::Status& reason = explained.outcome.reason;
    if (compared.status.code() == kRanksDisagree) {
      reason = WithSuffix(reason, ": ", compared.status.message());
    }
    Conclude(std::move(explained));
  });
}

void Voting::Conclude(Verdict verdict) {
  if (counts_as_attempt_) membership_.CountAttempt(verdict.outcome.committed);
  if (counts_as_attempt_ && !intent_.read_only()) {
    found_non_finite_ = verdict.finding == Verdict::Finding::kNotFinite;
  }
  if (verdict.finding != Verdict::Finding::kNone) ActOnFinding(verdict);
  if (verdict.quorum_ends) membership_.ExitQuorum(verdict.outcome.reason);
  std::exchange(then_, nullptr)(verdict);
}

void Voting::ActOnFinding(Verdict& verdict) {
  const QuorumId quorum = membership_.quorum().id;
  absl::Status& reason = verdict.outcome.reason;
  reason = Annotate(reason, "at step ", step_.value());
  const Event event = {
      .kind = verdict.states_differ() ? Event::Kind::kDamage : Event::Kind::kNonFinite,
      .step = step_,
      .quorum = quorum,
      .reason = std::string(reason.message())};
  sequence_.Do(action::Record{event, true});
  if (!verdict.job_stops) return;
  reason = Reword(reason, absl::StrCat("the job stops ", reason.message(), ". ",
                                       verdict.states_differ() ? kIfStatesDiffer : kIfNotFinite));
  membership_.AnnounceStop(step_, quorum, reason);
}

bool Voting::at_fault() const {
  const absl::StatusCode code = own_.error.code();
  return own_.evidence.choice == Choice::kVeto || code == kGpuFailed || code == kExhausted;
}

}  // namespace stayline::protocol
