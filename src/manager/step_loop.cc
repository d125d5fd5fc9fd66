#include "manager/step_loop.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/time/clock.h"

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "device/memory.h"

namespace stayline {
namespace {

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
      loader_(*options.checkpoints.resume_anyway, equipment_, *council_),
      saver_(equipment_, *council_),
      bad_samples_(options.max_skipped_samples),
      auditor_(equipment_.registry, equipment_.timeout),
      step_{.number = options.initial_step,
            .members = {name_},
            .shard = options.shard,
            .shard_count = options.shard_count,
            .keepable = *options.keep_steps} {}

StepLoop::~StepLoop() {
  if (mender_.has_value() && mender_->Disarm()) {
    council_->shards().Lose(Error(kAborted, "its program ended"));
  }
  mender_.reset();
  term_.reset();  // Aborts the open step's operations, which CloseStep then waits for.
  CloseStep();
}

absl::Status StepLoop::RegisterBuffer(const std::string& name, Buffer buffer, StateKind kind) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  RETURN_IF_ERROR(equipment_.registry.AddBuffer(name, buffer, kind));
  if (OnGpu(buffer)) gpus_of_state_.insert(buffer.device.index);
  return absl::OkStatus();
}

absl::Status StepLoop::RegisterState(const std::string& name, StateHooks hooks) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return equipment_.registry.Add(name, std::move(hooks));
}

absl::Status StepLoop::RegisterSetting(const std::string& name, std::string value) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return equipment_.registry.AddSetting(name, std::move(value));
}

absl::Status StepLoop::RegisterSamples(SampleHooks hooks) {
  RETURN_IF_ERROR(CheckCanRegister("a sampler"));
  RETURN_IF_ERROR(bad_samples_.Register(std::move(hooks)));
  council_->With(std::mem_fn(&MemberRules::SetAssignsSamples));
  return absl::OkStatus();
}

absl::Status StepLoop::CheckCanRegister(const std::string& name) const {
  if (!started_) return absl::OkStatus();
  return Error(kBadArgument, "'", name, "' must be registered before the first step");
}

absl::Status StepLoop::SetInitialStep(Step step) {
  if (started_) return Error(kBadArgument, "the initial step must be set before the first step");
  if (step < 0) return Error(kBadArgument, "the initial step is ", step.value());
  RETURN_IF_ERROR(council_->shards().Agree(absl::StrCat("go on from step ", step.value()), {}));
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
  whole_ = !intent.read_only();
  if (whole_ && !stop_.ok()) return Stop(stop_);
  absl::Time deadline = SteadyNow() + equipment_.patience();
  RETURN_IF_ERROR(AwaitTerm(intent, deadline));
  council_->WatchSignals();
  intent_ = intent;
  auto [step, kept] = council_->With(
      [&](MemberRules& rules) { return std::pair(rules.Plan(intent), rules.keeping()); });
  // A program resumes at the top of its loop, and may yet act on a read-only step's result.
  if (step.read_only) saver_.Invalidate();
  if (!step.read_only) RETURN_IF_ERROR(PrepareToTrain(step));
  if (audit_steps_ > 0 && !step.read_only && step.number % audit_steps_ == 0) {
    council_->With(std::mem_fn(&MemberRules::RequestAudit));
  }
  auditor_.BeginStep();
  step.resumed = origin_ == Origin::kCheckpoint;
  step.healed = std::exchange(origin_, Origin::kNone) != Origin::kNone;
  step.membership_changed = step.quorum != assigned_.quorum;
  assigned_ = step;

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

absl::Status StepLoop::PrepareToTrain(const StepInfo& step) {
  if (shard_ == 0) {
    const StatusPage& page = equipment_.page;
    page->held.store(step.number, std::memory_order_relaxed);
    page->begun.store(step.number, std::memory_order_relaxed);
    page->open.store(true, std::memory_order_relaxed);
    page->searchable.store(bad_samples_.registered(), std::memory_order_relaxed);
    page->trial.store(step.trial.has_value(), std::memory_order_relaxed);
  }
  absl::StatusOr<std::vector<std::string>> skips = bad_samples_.Review(step, term_->quorum());
  if (!skips.ok()) {
    RETURN_IF_ERROR(AuditBeforeSaving());
    council_->With([](MemberRules& rules) {
      if (rules.slot().has_value()) rules.AcceptStop();
    });
    assigned_ = step;
    return Stop(skips.status());
  }
  skips_ = *std::move(skips);
  if (step.trial.has_value()) {
    const int64_t size = bad_samples_.ShareSize(step);
    council_->With([size](MemberRules& rules) { rules.SetShareSize(size); });
  }
  return SaveIfDue(step);
}

absl::Status StepLoop::SaveIfDue(const StepInfo& step) {
  if (!equipment_.job_folder.has_value() && !equipment_.run_folder.has_value())
    return absl::OkStatus();
  const protocol::Quorum& quorum = term_->quorum();
  const bool first = std::exchange(scheduled_for_, quorum.id) != quorum.id;
  // Nobody can audit a sole holder.
  const bool sole = step.members.size() == 1 ||
                    (first && std::ranges::count_if(quorum.members, &protocol::Member::holds) == 1);
  const absl::Time now = absl::Now();
  if (first) {
    schedule_.OnQuorum(council_->With([](MemberRules& rules) { return rules.checkpoints(); }),
                       quorum.save_step, std::exchange(lost_peer_, false) && sole, now);
  }
  schedule_.OnStep(step, now, [this](Step from) { return saver_.HasFrom(from); });
  if (!step.is_leader) return absl::OkStatus();
  const auto [audited, fresh] = council_->With([](MemberRules& rules) {
    return std::pair(rules.audited(), rules.version()->committed_by.counter == 0);
  });
  // A first state, or one from a checkpoint, needs no saving.
  if (fresh) schedule_.Cancel();
  if (!(audited || (first && sole)) ||
      !council_->Whether("see if a checkpoint is due", [this](auto&) { return schedule_.due(); })) {
    return absl::OkStatus();
  }
  const absl::Status saved = saver_.Save().status();  // Training goes on whatever the disks say.
  schedule_.OnSaved(now, absl::Now());
  return saved;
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
  own->evidence.saves_next = !assigned_.read_only && schedule_.SavesAfter(assigned_);
  const QuorumId quorum = term_.has_value() ? term_->id() : assigned_.quorum;
  Verdict verdict =
      early_verdict_.has_value() ? *std::exchange(early_verdict_, {}) : Vote(intent_, *own);
  const StepOutcome& outcome = verdict.outcome;
  Report(quorum, verdict);
  // Any other stop may have a state to save, which is whole only at the start of the next step.
  if (verdict.finding == Verdict::Finding::kNoMajority) {
    council_->Depart(false).IgnoreError();
    return outcome.reason;
  }
  // What is done once for the job may have failed on a single shard.
  if (assigned_.read_only) {
    const absl::Status stop = council_->shards().Agree("see if the job stops", stop_);
    if (council_->shards().loss().ok()) stop_ = stop;
  }
  if (!outcome.committed) {
    council_->With(std::mem_fn(&MemberRules::DropStep));
    RETURN_IF_ERROR(council_->shards().loss());
    if (IsMisuse(outcome.reason)) return outcome.reason;
  } else if (!assigned_.read_only) {
    whole_ = false;
    if (quorum != assigned_.quorum) assigned_.is_leader = step().is_leader;
    for (const auto& hook : commit_hooks_) hook(assigned_, outcome);
  }
  return std::move(verdict.outcome);
}

Verdict StepLoop::Vote(const Intent& intent, const OpenStep::Result& own) {
  const Step step = council_->With([](MemberRules& rules) { return rules.version()->step; });
  Verdict verdict = term_->AuditAndVote(intent, own, auditor_);
  const bool trial = intent.kind == StepKind::kTrain && assigned_.trial.has_value();
  if (!trial) failures_in_a_row_ = verdict.outcome.committed ? 0 : failures_in_a_row_ + 1;
  if (!intent.read_only() && !trial)
    retries_non_finite_ = verdict.finding == Verdict::Finding::kNotFinite;
  if (verdict.finding != Verdict::Finding::kNone) ActOnFinding(step, verdict);
  if (verdict.quorum_ends) EndTerm(verdict.outcome.reason);
  return verdict;
}

void StepLoop::ActOnFinding(Step step, Verdict& verdict) {
  absl::Status& reason = verdict.outcome.reason;
  reason = Annotate(reason, "at step ", step.value());
  const Event event = {
      .kind = verdict.states_differ() ? Event::Kind::kDamage : Event::Kind::kNonFinite,
      .step = step,
      .quorum = term_->id(),
      .reason = std::string(reason.message())};
  equipment_.events.Tell(event);
  if (!verdict.job_stops) return;
  reason = Reword(reason, absl::StrCat("the job stops ", reason.message(), ". ",
                                       verdict.states_differ() ? kIfStatesDiffer : kIfNotFinite));
  AnnounceStop(step, reason);
}

void StepLoop::Report(QuorumId quorum, const Verdict& verdict) {
  const StepOutcome& outcome = verdict.outcome;
  const StepInfo& step = assigned_;
  if (outcome.committed && step.read_only) return;
  if (outcome.committed && shard_ == 0) {
    const StatusPage& page = equipment_.page;
    page->held.store(step.number + 1, std::memory_order_relaxed);
    page->open.store(false, std::memory_order_relaxed);
    page->commits.fetch_add(1, std::memory_order_relaxed);
  }
  for (std::string& skip : outcome.committed ? std::exchange(skips_, {}) : decltype(skips_)()) {
    const Event event = {.kind = Event::Kind::kSkip,
                         .step = step.number,
                         .quorum = quorum,
                         .reason = std::move(skip)};
    step.is_leader ? equipment_.events.Tell(event) : equipment_.events.Record(event);
  }
  if (!outcome.committed && verdict.finding == Verdict::Finding::kNone && shard_ == 0 &&
      !step.trial.has_value()) {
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

void StepLoop::Leave() { council_->Request(shards::Request::kLeave); }

void StepLoop::SetShrinkOnly(bool shrink_only) {
  council_->Request(shrink_only ? shards::Request::kShrinkOnly : shards::Request::kAllowJoiners);
}

void StepLoop::SetSlack(absl::Duration slack) {
  next_slack_ = std::max(slack, absl::ZeroDuration());
  council_->With([this](MemberRules& rules) { rules.SetSlack(next_slack_); });
}

void StepLoop::SetStep(const StepInfo& step) {
  const MutexLock lock(mutex_);
  step_ = step;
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
  const absl::Status of_other_groups =
      step != nullptr ? step->AwaitOtherGroups() : absl::OkStatus();
  CloseStep();
  early_verdict_.reset();
  equipment_.slack = next_slack_;
  return of_other_groups;
}

}  // namespace stayline
