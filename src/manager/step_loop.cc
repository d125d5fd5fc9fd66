#include "manager/step_loop.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"

namespace stayline {
namespace {

using protocol::AuditScope;
using protocol::Intent;
using protocol::MemberRules;
using protocol::StepKind;
using protocol::Verdict;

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

absl::Status StepLoop::NoOpenStep(absl::string_view what) {
  return Error(kBadArgument, what, " needs an open step: call StartStep, or StartReadOnlyStep for ",
               "work that changes no state");
}

StepLoop::StepLoop(const ManagerOptions& options, Equipment equipment,
                   std::unique_ptr<Council> council)
    : name_{options.replica},
      shard_(options.shard),
      audit_steps_(options.audit_steps),
      equipment_(std::move(equipment)),
      council_(std::move(council)),
      checkpointer_(options.checkpoints, equipment_, *council_),
      auditor_(equipment_.registry, equipment_.timeout),
      step_{.number = options.initial_step,
            .members = {name_},
            .shard = options.shard,
            .shard_count = options.shard_count,
            .keepable = *options.keep_steps} {}

StepLoop::~StepLoop() {
  if (mender_.has_value() && mender_->Disarm()) {
    council_->crew().Lose(Error(kAborted, "its program ended"));
  }
  mender_.reset();
  term_.reset();  // Aborts the open step's operations, which CloseStep then waits for.
  CloseStep();
}

absl::Status StepLoop::RegisterBuffer(const std::string& name, Buffer buffer, StateKind kind) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return equipment_.registry.AddBuffer(name, buffer, kind);
}

absl::Status StepLoop::RegisterState(const std::string& name, StateHooks hooks) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return equipment_.registry.Add(name, std::move(hooks));
}

absl::Status StepLoop::RegisterSetting(const std::string& name, std::string value) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return equipment_.registry.AddSetting(name, std::move(value));
}

absl::Status StepLoop::CheckCanRegister(const std::string& name) const {
  if (!started_) return absl::OkStatus();
  return Error(kBadArgument, "'", name, "' must be registered before the first step");
}

absl::Status StepLoop::SetInitialStep(Step step) {
  if (started_) return Error(kBadArgument, "the initial step must be set before the first step");
  if (step < 0) return Error(kBadArgument, "the initial step is ", step.value());
  RETURN_IF_ERROR(council_->crew().Agree(absl::StrCat("go on from step ", step.value()), {}));
  council_->With([&](MemberRules& rules) { rules.LoadedCheckpoint(step, RandomNonce()); });
  const MutexLock lock(mutex_);
  step_.number = step;
  return absl::OkStatus();
}

void StepLoop::OnCommit(std::function<void(const StepInfo&, const StepOutcome&)> hook) {
  commit_hooks_.push_back(std::move(hook));
}

absl::StatusOr<StepInfo> StepLoop::StartStep() { return Start({.kind = StepKind::kTrain}); }

absl::StatusOr<StepInfo> StepLoop::StartReadOnlyStep(const std::string& label) {
  if (!label.empty()) RETURN_IF_ERROR(CheckName("step's label", label));
  return Start({.kind = StepKind::kReadOnly, .label = label});
}

absl::StatusOr<StepInfo> StepLoop::Start(const Intent& intent) {
  RETURN_IF_ERROR(DropUntouchedStep());
  absl::Time deadline = SteadyNow() + equipment_.patience();
  RETURN_IF_ERROR(AwaitTerm(intent, deadline));
  intent_ = intent;
  auto [step, kept] = council_->With(
      [&](MemberRules& rules) { return std::pair(rules.Plan(intent), rules.keeping()); });
  RETURN_IF_ERROR(checkpointer_.SaveIfDue(step));
  if (audit_steps_ > 0 && !step.read_only && step.number % audit_steps_ == 0) {
    council_->With(std::mem_fn(&MemberRules::RequestAudit));
  }
  auditor_.BeginStep();
  step.resumed = origin_ == Origin::kCheckpoint;
  step.healed = std::exchange(origin_, Origin::kNone) != Origin::kNone;
  step.membership_changed = step.quorum != dealt_.quorum;
  dealt_ = step;

  const auto opened =
      std::make_shared<OpenStep>(step, *equipment_.group, term_->timeout(), kept,
                                 GradientCheck::Options{retries_non_finite_, equipment_.timeout});
  if (term_->healing()) term_->Oversee([opened] { return opened->waiting(); });
  if (step.keepable) StartKeeping(opened);
  const MutexLock lock(mutex_);
  step_ = step;
  open_step_ = opened;
  return step;
}

void StepLoop::ReportSamples(int64_t samples) {
  if (const std::shared_ptr<OpenStep> step = open_step()) step->ReportSamples(samples);
}

Work StepLoop::AllReduce(Buffer buffer, Average average) {
  return SubmitToStep(
      Operation::AllReduce(buffer, average == Average::kNone ? ReduceOp::kSum : ReduceOp::kAvg),
      {.weigh_by_samples = average == Average::kOverSamples, .gradient = true});
}

Work StepLoop::Submit(Operation operation) { return SubmitToStep(std::move(operation), {}); }

Work StepLoop::SubmitToStep(Operation operation, OpenStep::Role role) {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr) return Work(NoOpenStep(Name(operation.kind)));
  return step->Submit(std::move(operation), role);
}

void StepLoop::ReportError(const absl::Status& error) {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr || !step->Veto(error)) {
    LogWarning(name_.text, " reported an error with no step left to veto: ", error.message());
  }
}

void StepLoop::ReportNonFinite(bool own) {
  using enum protocol::GradientState;
  if (const auto step = open_step()) step->ReportGradient(own ? kOwnNotFinite : kNotFinite);
}

void StepLoop::RequireEqual(const std::string& name, std::string value) {
  auditor_.AddValue(name, std::move(value));
}

absl::Status StepLoop::step_status() const {
  const std::shared_ptr<OpenStep> step = open_step();
  return step == nullptr ? absl::OkStatus() : step->status();
}

StepInfo StepLoop::step() const {
  const MutexLock lock(mutex_);
  return step_;
}

absl::StatusOr<StepOutcome> StepLoop::Commit() {
  if (mender_.has_value()) AwaitContributions().IgnoreError();  // The vote will say it.
  std::optional<OpenStep::Result> own = CloseStep();
  if (!own.has_value()) return NoOpenStep("Commit");
  own->evidence.saves_next = !dealt_.read_only && checkpointer_.SavesAfter(dealt_);
  const QuorumId quorum = term_.has_value() ? term_->id() : dealt_.quorum;
  Verdict verdict =
      early_verdict_.has_value() ? *std::exchange(early_verdict_, {}) : Vote(intent_, *own);
  const StepOutcome& outcome = verdict.outcome;
  Report(quorum, verdict);
  // Any other stop may have a state to save, which is whole only at the start of the next step.
  if (verdict.finding == Verdict::Finding::kNoMajority) {
    council_->Depart(false).IgnoreError();
    return outcome.reason;
  }
  if (!outcome.committed) {
    council_->With(std::mem_fn(&MemberRules::DropStep));
    RETURN_IF_ERROR(council_->crew().loss());
    if (IsMisuse(outcome.reason)) return outcome.reason;
  } else if (!dealt_.read_only) {
    if (quorum != dealt_.quorum) dealt_.is_leader = step().is_leader;
    for (const auto& hook : commit_hooks_) hook(dealt_, outcome);
  }
  return std::move(verdict.outcome);
}

Verdict StepLoop::Vote(const Intent& intent, const OpenStep::Result& own) {
  const Step step = council_->With([](MemberRules& rules) { return rules.version()->step; });
  Verdict verdict = term_->AuditAndVote(intent, own, auditor_);
  failures_in_a_row_ = verdict.outcome.committed ? 0 : failures_in_a_row_ + 1;
  if (!intent.read_only()) retries_non_finite_ = verdict.finding == Verdict::Finding::kNotFinite;
  if (verdict.finding != Verdict::Finding::kNone) ActOnFinding(step, verdict);
  if (verdict.quorum_ends) EndTerm(verdict.outcome.reason);
  return verdict;
}

void StepLoop::ActOnFinding(Step step, Verdict& verdict) {
  absl::Status& reason = verdict.outcome.reason;
  reason = Annotate(reason, "at step ", step.value());
  Event event = {.kind = verdict.states_differ() ? Event::Kind::kDamage : Event::Kind::kNonFinite,
                 .step = step,
                 .quorum = term_->id(),
                 .reason = std::string(reason.message())};
  equipment_.events.Tell(event);
  if (!verdict.job_stops) return;
  reason = Reword(reason, absl::StrCat("the job stops ", reason.message(), ". ",
                                       verdict.states_differ() ? kIfStatesDiffer : kIfNotFinite));
  council_->With([&](MemberRules& rules) { rules.Stop(reason); });
  event.kind = Event::Kind::kStop;
  event.reason = std::string(reason.message());
  equipment_.events.Record(event);
}

void StepLoop::Report(QuorumId quorum, const Verdict& verdict) {
  const StepOutcome& outcome = verdict.outcome;
  const StepInfo& step = dealt_;
  if (outcome.committed && step.read_only) return;
  if (!outcome.committed && verdict.finding == Verdict::Finding::kNone && shard_ == 0) {
    LogInfo(name_.text, " did not commit ", step.read_only ? "a read-only step at " : "", "step ",
            step.number.value(), ": ", outcome.reason.message());
  }
  equipment_.events.Record({.kind = outcome.committed ? Event::Kind::kCommit : Event::Kind::kAbort,
                            .step = step.number,
                            .quorum = quorum,
                            .participants = static_cast<int>(outcome.contributors.size()),
                            .reason = std::string(outcome.reason.message())});
}

absl::Status StepLoop::AwaitChange(absl::Duration timeout) {
  if (open_step() != nullptr) {
    return Error(kBadArgument, "AwaitChange is for between steps; Commit first");
  }
  return council_->AwaitChange(timeout);
}

void StepLoop::Leave() { council_->Request(crew::Request::kLeave); }

void StepLoop::SetShrinkOnly(bool shrink_only) {
  council_->Request(shrink_only ? crew::Request::kShrinkOnly : crew::Request::kAllowJoiners);
}

void StepLoop::SetSlack(absl::Duration slack) {
  next_slack_ = std::max(slack, absl::ZeroDuration());
  council_->With([this](MemberRules& rules) { rules.SetSlack(next_slack_); });
}

absl::Status StepLoop::Finish(bool audit) {
  RETURN_IF_ERROR(DropUntouchedStep());
  const Intent intent = {.kind = StepKind::kFinish};
  auditor_.BeginStep();
  for (absl::Time deadline = SteadyNow() + equipment_.patience(); !holds_final_state_;) {
    if (const absl::Status seated = AwaitTerm(intent, deadline); !seated.ok()) {
      // The vote may have reached others and not this replica.
      if (holds_final_state_) break;
      return seated;
    }
    // A member that trains on would otherwise wait for this one in its next operation.
    equipment_.group->Abort("this replica is finishing");
    const StepInfo last = council_->With([&](MemberRules& rules) { return rules.Plan(intent); });
    {
      const MutexLock lock(mutex_);
      step_ = last;
    }
    if (term_->healing()) term_->Oversee([] { return true; });
    const Verdict verdict =
        Vote(intent, {.evidence = {.scope = audit ? AuditScope::kWindow : AuditScope::kDeclined}});
    if (verdict.somebody_trains) {
      council_->Depart(false).IgnoreError();
      return Error(kLeft,
                   "other replicas train on, so this one has left the job instead of ending it");
    }
    if (verdict.quorum_ends) continue;
    term_.reset();
    holds_final_state_ = true;
    const absl::Status saved = checkpointer_.SaveAtFinish(last);
    council_->Depart(true).IgnoreError();
    RETURN_IF_ERROR(saved);
  }
  const Step last = council_->With([](MemberRules& rules) { return rules.version()->step; });
  equipment_.events.Record({.kind = Event::Kind::kFinish, .step = last});
  return absl::OkStatus();
}

std::shared_ptr<OpenStep> StepLoop::open_step() const {
  const MutexLock lock(mutex_);
  return open_step_;
}

std::optional<OpenStep::Result> StepLoop::CloseStep() {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr) return std::nullopt;
  OpenStep::Result result = step->Close();
  const MutexLock lock(mutex_);
  open_step_.reset();
  return result;
}

absl::Status StepLoop::DropUntouchedStep() {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step != nullptr && step->touched()) {
    return Error(kBadArgument,
                 "a step is still open and has operations or an error; Commit it first");
  }
  if (step != nullptr) StopKeeping(*step);
  CloseStep();
  early_verdict_.reset();
  equipment_.slack = next_slack_;
  return absl::OkStatus();
}

}  // namespace stayline
