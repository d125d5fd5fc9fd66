#include "manager/step_loop.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace stayline {
namespace {

using protocol::Choice;
using protocol::Intent;
using protocol::MemberRules;
using protocol::StepKind;
using protocol::Verdict;

// Whether another quorum might do better.
bool IsTransient(const absl::Status& error) {
  const absl::StatusCode code = error.code();
  return code == kPeerLost || code == kAborted || code == kDeadline || code == kCorrupt;
}

absl::Status NoOpenStep(absl::string_view what) {
  return Error(kBadArgument, what, " needs an open step: call StartStep, or StartReadOnlyStep for ",
               "work that changes no state");
}

}  // namespace

StepLoop::StepLoop(const protocol::Hello& identity, Equipment equipment,
                   std::unique_ptr<Membership> membership)
    : name_(identity.replica),
      equipment_(std::move(equipment)),
      membership_(std::move(membership)),
      step_{.number = identity.standing.version->step, .members = {name_}} {}

StepLoop::~StepLoop() {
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

absl::Status StepLoop::CheckCanRegister(const std::string& name) const {
  if (!started_) return absl::OkStatus();
  return Error(kBadArgument, "state '", name, "' must be registered before the first step");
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
  RETURN_IF_ERROR(AwaitTerm(intent, SteadyNow() + equipment_.timeout));
  intent_ = intent;
  StepInfo step = membership_->With([&](MemberRules& rules) { return rules.Plan(intent); });
  step.healed = std::exchange(healed_, false);

  const MutexLock lock(mutex_);
  step.membership_changed = step.quorum != step_.quorum;
  step_ = step;
  open_step_ = std::make_shared<OpenStep>(step, *equipment_.group);
  return step;
}

absl::Status StepLoop::AwaitTerm(const Intent& intent, absl::Time deadline) {
  if (!std::exchange(started_, true)) membership_->Describe(equipment_.registry.layout());
  for (;;) {
    if (term_.has_value()) {
      const absl::Status fit =
          membership_->With([&](MemberRules& rules) { return rules.CheckSeat(intent); });
      if (fit.ok()) return fit;
      EndTerm(fit);
    }
    BackOff();
    ASSIGN_OR_RETURN(Membership::Admission admission, membership_->AwaitQuorum(intent, deadline));
    absl::Status begun = BeginTerm(std::move(admission));
    if (begun.ok()) continue;
    if (!IsTransient(begun)) return begun;
    if (SteadyNow() >= deadline) {
      return Error(kDeadline, "no quorum worked in time: ", begun.message());
    }
    LogInfo(name_.text, " asks for another quorum: ", begun.message());
    ++failures_in_a_row_;
  }
}

absl::Status StepLoop::BeginTerm(Membership::Admission admission) {
  const auto give_up = [this](const absl::Status& reason) {
    EndTerm(reason);
    // Members may be waiting for this one to connect, and it may never ask for another quorum.
    membership_->Withdraw();
  };
  absl::Cleanup on_exception = [&] { give_up(Error(kAborted, "a state hook threw an exception")); };
  absl::Status begun = term_.emplace(equipment_, *membership_, std::move(admission)).Begin();
  std::move(on_exception).Cancel();
  healed_ |= begun.ok() && term_->healed();
  if (!begun.ok()) give_up(begun);
  return begun;
}

void StepLoop::EndTerm(const absl::Status& reason) {
  term_.reset();
  membership_->Vacate(std::string(reason.message()));
}

void StepLoop::BackOff() const {
  constexpr int kFreeFailures = 3;
  if (failures_in_a_row_ <= kFreeFailures) return;
  absl::SleepFor(absl::Milliseconds(1 << std::min(failures_in_a_row_ - kFreeFailures, 9)));
}

void StepLoop::ReportSamples(int64_t samples) {
  if (const std::shared_ptr<OpenStep> step = open_step()) step->ReportSamples(samples);
}

Work StepLoop::AllReduce(Buffer buffer, Average average) {
  return SubmitToStep(
      Operation::AllReduce(buffer, average == Average::kNone ? ReduceOp::kSum : ReduceOp::kAvg),
      average == Average::kOverSamples);
}

Work StepLoop::Submit(Operation operation) { return SubmitToStep(std::move(operation), false); }

Work StepLoop::SubmitToStep(Operation operation, bool weigh_by_samples) {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr) return Work(NoOpenStep(Name(operation.kind)));
  return step->Submit(std::move(operation), weigh_by_samples);
}

void StepLoop::ReportError(const absl::Status& error) {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr || !step->Veto(error)) {
    LogWarning(name_.text, " reported an error with no step left to veto: ", error.message());
  }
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
  const std::optional<OpenStep::Result> own = CloseStep();
  if (!own.has_value()) return NoOpenStep("Commit");
  const StepInfo info = step();
  StepOutcome outcome = Vote(intent_, *own).outcome;
  Report(info, outcome);
  if (IsMisuse(own->error)) return own->error;
  if (outcome.committed && !info.read_only) {
    for (const auto& hook : commit_hooks_) hook(info, outcome);
  }
  return outcome;
}

Verdict StepLoop::Vote(const Intent& intent, const OpenStep::Result& own) {
  // A member that failed still votes, so that all learn why. After a timeout, though, the vote
  // would only wait for the same peer again.
  absl::StatusOr<Verdict> counted = Error(kAborted, "no vote was taken");
  if (own.error.code() != kDeadline) {
    counted = term_->Vote(membership_->With(
        [&](MemberRules& rules) { return rules.Vote(intent, own.choice, own.samples); }));
  }
  Verdict verdict = counted.value_or(Verdict{.outcome = {.reason = counted.status()}});
  // This replica's own error says the most, unless all it saw was the effect of another's veto.
  if (own.choice == Choice::kVeto || (own.choice == Choice::kFailed && !verdict.vetoed)) {
    verdict.outcome.reason = own.error;
  }
  failures_in_a_row_ = verdict.outcome.committed ? 0 : failures_in_a_row_ + 1;
  if (verdict.quorum_ends) EndTerm(verdict.outcome.reason);
  return verdict;
}

void StepLoop::Report(const StepInfo& step, const StepOutcome& outcome) {
  if (outcome.committed && step.read_only) return;
  if (!outcome.committed) {
    LogInfo(name_.text, " did not commit ", step.read_only ? "a read-only step at " : "", "step ",
            step.number.value(), ": ", outcome.reason.message());
  }
  equipment_.events.Record({.kind = outcome.committed ? Event::Kind::kCommit : Event::Kind::kAbort,
                            .step = step.number,
                            .quorum = step.quorum,
                            .participants = static_cast<int>(outcome.contributors.size()),
                            .reason = std::string(outcome.reason.message())});
}

absl::Status StepLoop::AwaitChange(absl::Duration timeout) {
  if (open_step() != nullptr) {
    return Error(kBadArgument, "AwaitChange is for between steps; Commit first");
  }
  return membership_->AwaitChange(timeout);
}

void StepLoop::Leave() { membership_->RequestLeave(); }

absl::Status StepLoop::Finish() {
  RETURN_IF_ERROR(DropUntouchedStep());
  const Intent intent = {.kind = StepKind::kFinish};
  const absl::Time deadline = SteadyNow() + equipment_.timeout;
  for (;;) {
    if (const absl::Status seated = AwaitTerm(intent, deadline); !seated.ok()) {
      // The vote may have reached others and not this replica.
      if (!membership_->With([](MemberRules& rules) { return rules.holds_final_state(); })) {
        return seated;
      }
      break;
    }
    // A member that trains on would otherwise wait for this one in its next operation.
    equipment_.group->Abort("this replica is finishing");
    const Verdict verdict = Vote(intent, {});
    if (verdict.somebody_trains) {
      membership_->Depart(false);
      return Error(kLeft,
                   "other replicas train on, so this one has left the job instead of ending it");
    }
    if (!verdict.quorum_ends) break;
  }
  term_.reset();
  membership_->Depart(true);
  const Step last = membership_->With([](MemberRules& rules) { return rules.version()->step; });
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
  CloseStep();
  return absl::OkStatus();
}

}  // namespace stayline
