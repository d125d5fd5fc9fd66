#include "manager/manager_impl.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "base/environment.h"
#include "base/log.h"
#include "base/sleep.h"
#include "base/status.h"
#include "base/text.h"
#include "device/memory.h"
#include "manager/settings.h"

namespace stayline {
namespace {

namespace call = protocol::call;
using protocol::Request;
using protocol::StepKind;
using Answer = protocol::action::Return;

constexpr size_t kMaxTally = 1 << 18;

absl::Status NoOpenStep(absl::string_view what) {
  return Error(kBadArgument, what, " needs an open step: call StartStep, or StartReadOnlyStep for ",
               "work that changes no state");
}

OpenStep::Role GradientRole(Average average) {
  return {.weigh_by_samples = average == Average::kOverSamples, .gradient = true};
}

ReduceOp OperatorFor(Average average) {
  return average == Average::kNone ? ReduceOp::kSum : ReduceOp::kAvg;
}

// A job that resumes does not need replica 0, whose machine may be why it has to.
bool Resumes(const CheckpointStore& checkpoints) {
  const protocol::result::Checkpoints found = checkpoints.List();
  return !found.in_job_folder.empty() || !found.in_run_folder.empty() || !found.in_memory.empty();
}

}  // namespace

ManagerImpl::ManagerImpl(const ManagerOptions& options, Executor::Resources resources,
                         shards::Connections siblings, std::unique_ptr<client::Link> link)
    : options_(options),
      group_(resources.endpoints.group),
      heartbeat_timeout_(protocol::kHeartbeatsPerTimeout * siblings.heartbeat_interval),
      awaits_first_replica_(AwaitsFirstReplica(options) && !Resumes(resources.checkpoints)),
      program_(options.timeout),
      on_loss_(*options.keep_steps ? LossPolicy::kHandBack : LossPolicy::kRetry),
      driver_(options, std::move(resources), program_, activity_, std::move(siblings),
              std::move(link)),
      step_{.number = options.initial_step,
            .members = {{options.replica}},
            .shard = options.shard,
            .shard_count = options.shard_count,
            .keepable = *options.keep_steps} {}

ManagerImpl::~ManagerImpl() {
  if (keeper_.has_value() && keeper_->Disarm()) {
    driver_.shards().Lose(Error(kAborted, "its program ended"));
  }
  keeper_.reset();
  driver_.executor().Execute(protocol::action::Release{});
  // That aborts the open step's operations, which CloseStep then waits for.
  driver_.executor().Execute(protocol::action::Disconnect{});
  CloseStep();
}

absl::Status ManagerImpl::Open() {
  if (options_.drain_on_sigterm == true) WatchSignals();
  return driver_.Call(call::Open{SharedSettings(options_), options_.connect_timeout}).status;
}

absl::Status ManagerImpl::RegisterBuffer(const std::string& name, Buffer buffer, StateKind kind) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  RETURN_IF_ERROR(program_.registry().AddBuffer(name, buffer, kind));
  if (OnGpu(buffer)) gpus_of_state_.insert(buffer.device.index);
  return absl::OkStatus();
}

absl::Status ManagerImpl::RegisterState(const std::string& name, StateHooks hooks) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return program_.registry().Add(name, std::move(hooks));
}

absl::Status ManagerImpl::RegisterSetting(const std::string& name, std::string value) {
  RETURN_IF_ERROR(CheckCanRegister(name));
  return program_.registry().AddSetting(name, std::move(value));
}

absl::Status ManagerImpl::RegisterSamples(SampleHooks hooks) {
  RETURN_IF_ERROR(CheckCanRegister("a sampler"));
  return program_.AddSampler(std::move(hooks));
}

absl::StatusOr<size_t> ManagerImpl::ExtendTally(size_t count) {
  RETURN_IF_ERROR(CheckCanRegister("a tally"));
  if (count > kMaxTally - tally_.size()) {
    return Error(kBadArgument, "the tally would have more than ", kMaxTally, " numbers");
  }
  tally_.resize(tally_.size() + count);
  return tally_.size() - count;
}

absl::Status ManagerImpl::CheckCanRegister(const std::string& name) const {
  if (!introduced_) return absl::OkStatus();
  return Error(kBadArgument, "'", name, "' must be registered before the first step");
}

void ManagerImpl::ExpectSteps(int64_t total) {
  if (options_.shard == 0) driver_.executor().resources().reporter.ExpectSteps(total);
}

absl::Status ManagerImpl::SetInitialStep(Step step) {
  if (introduced_) return Error(kBadArgument, "the initial step must be set before the first step");
  if (step < 0) return Error(kBadArgument, "the initial step is ", step.value());
  RETURN_IF_ERROR(driver_.Call(call::SetInitialStep{step}).status);
  const MutexLock lock(mutex_);
  step_.number = step;
  return absl::OkStatus();
}

void ManagerImpl::OnCommit(std::function<void(const StepInfo&, const StepOutcome&)> hook) {
  commit_hooks_.push_back(std::move(hook));
}

absl::Status ManagerImpl::Introduce() {
  if (introduced_) return absl::OkStatus();
  // So that NCCL is set up with the quorum. A group that has another GPU already keeps that.
  if (gpus_of_state_.size() == 1) group_->UseGpu(*gpus_of_state_.begin()).IgnoreError();
  const Executor::Resources& resources = driver_.executor().resources();
  protocol::Layout layout = program_.registry().layout();
  // A replica that differs in this could connect to nobody, and would only fail the others'
  // quorums.
  layout.settings[kEncryptVariable] = resources.endpoints.heal.options().key ? "1" : "0";
  const Answer answer = driver_.Call(call::Introduce{
      .layout = std::move(layout),
      .shards = {resources.endpoints.handles()},
      .folders = resources.checkpoints.folders(),
      .awaits_first_replica = awaits_first_replica_,
      .max_skipped_samples = program_.MaxSkippedSamples(options_.max_skipped_samples),
      .tally_size = tally_.size(),
      .store = resources.checkpoints.store_id()});
  introduced_ = answer.status.ok();
  return answer.status;
}

Answer ManagerImpl::Begin(const protocol::Intent& intent, bool whole) {
  const ProgramActivity::Call waiting(activity_);
  if (const std::shared_ptr<OpenStep> step = open_step()) {
    if (step->touched()) {
      return {Error(kBadArgument,
                    "a step is still open and has operations or an error; Commit it first")};
    }
    if (keeper_.has_value()) keeper_->Cancel();
    const absl::Status of_other_groups = step->AwaitOtherGroups();
    CloseStep();
    if (!of_other_groups.ok()) return {of_other_groups};
  }
  if (const absl::Status introduced = Introduce(); !introduced.ok()) return {introduced};
  driver_.executor().set_slack(slack_);
  program_.auditor().ClearValues();
  std::ranges::fill(tally_, 0);
  return driver_.Call(call::Start{intent, stop_, whole, slack_, on_loss_});
}

absl::StatusOr<StepInfo> ManagerImpl::StartStep() { return Start({.kind = StepKind::kTrain}); }

absl::StatusOr<StepInfo> ManagerImpl::StartReadOnlyStep(const std::string& label) {
  if (!label.empty()) RETURN_IF_ERROR(CheckName("step's label", label));
  return Start({.kind = StepKind::kReadOnly, .label = label});
}

absl::StatusOr<StepInfo> ManagerImpl::Start(const protocol::Intent& intent) {
  Answer answer = Begin(intent, true);
  RETURN_IF_ERROR(answer.status);
  WatchSignals();
  program_.auditor().BeginStep();
  assigned_ = *std::move(answer.step);
  assigned_.shard = options_.shard;
  audits_window_ = answer.audits_window;

  Executor& executor = driver_.executor();
  const auto opened = std::make_shared<OpenStep>(
      assigned_, *group_, timer_,
      OpenStep::Options{.timeout = executor.step_timeout(),
                        .on_loss = on_loss_,
                        .refuses_in_place = *options_.keep_steps,
                        .moved = answer.moved,
                        .check = {answer.retries_non_finite, options_.timeout}});
  if (QuorumSession& session = *executor.session(); session.healing()) {
    session.WatchHealing(executor.peer_timeout(), [opened] { return opened->waiting(); });
  }
  if (assigned_.keepable) keeper_.emplace(driver_, opened);
  activity_.set_open_step(opened);
  const MutexLock lock(mutex_);
  return step_ = assigned_;
}

void ManagerImpl::ReportSamples(int64_t samples) {
  if (const std::shared_ptr<OpenStep> step = open_step()) step->ReportSamples(samples);
}

Work ManagerImpl::AllReduce(Buffer buffer, Average average) {
  return SubmitToStep(Operation::AllReduce(buffer, OperatorFor(average)), GradientRole(average));
}

Work ManagerImpl::Submit(Operation operation) { return SubmitToStep(std::move(operation), {}); }

Work ManagerImpl::SubmitToStep(Operation operation, OpenStep::Role role) {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr) return Work(NoOpenStep(Name(operation.kind)));
  return step->Submit(std::move(operation), role);
}

void ManagerImpl::SetLossPolicy(LossPolicy policy) {
  if (*options_.keep_steps || std::exchange(on_loss_, policy) != LossPolicy::kRetry) return;
  const std::shared_ptr<OpenStep> step = open_step();
  const bool may_keep = policy != LossPolicy::kRetry && step != nullptr && !assigned_.keepable &&
                        !assigned_.read_only && !assigned_.trial.has_value();
  if (!may_keep || !step->SetLossPolicy(policy)) return;
  assigned_.keepable = true;
  keeper_.emplace(driver_, step);
}

void ManagerImpl::Contribute(Buffer input, Buffer output, Average average) {
  if (const std::shared_ptr<OpenStep> step = open_step()) {
    step->Contribute(Operation::AllReduce(input, output, OperatorFor(average)),
                     GradientRole(average));
  }
}

Work ManagerImpl::Contribute(Operation all_reduce) {
  const std::shared_ptr<OpenStep> step = open_step();
  return step == nullptr ? Work(NoOpenStep("Contribute"))
                         : step->Contribute(std::move(all_reduce), {});
}

absl::StatusOr<StepInfo> ManagerImpl::AwaitContributions() {
  const std::shared_ptr<OpenStep> open = open_step();
  if (open == nullptr) return NoOpenStep("AwaitContributions");
  const ProgramActivity::Call waiting(activity_);
  if (keeper_.has_value()) {
    if (std::optional<StepInfo> now = keeper_->Await()) Show(*std::move(now));
    if (keeper_->settled()) keeper_.reset();
  } else {
    open->SendContributions();
    open->Stay(open->Gather());
  }
  RETURN_IF_ERROR(open->status());
  StepInfo now = step();
  now.incomplete = keeper_.has_value();
  return now;
}

absl::Status ManagerImpl::MakeUp(const std::vector<int64_t>& note, bool whole,
                                 const std::function<absl::Status(const Survivors&)>& divide) {
  if (!keeper_.has_value() || keeper_->armed()) {
    return Error(kBadArgument, "MakeUp is for a step that AwaitContributions has found incomplete");
  }
  const ProgramActivity::Call waiting(activity_);
  ASSIGN_OR_RETURN(StepInfo now, keeper_->MakeUp(note, whole, divide));
  Show(std::move(now));
  return absl::OkStatus();
}

void ManagerImpl::ReportError(const absl::Status& error) {
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr || !step->Veto(error)) {
    LogWarning(options_.replica, " reported an error with no step left to veto: ", error.message());
  }
}

void ManagerImpl::ReportNonFinite(bool own) {
  using enum protocol::GradientState;
  if (const auto step = open_step()) step->ReportGradient(own ? kOwnNotFinite : kNotFinite);
}

void ManagerImpl::RequireEqual(const std::string& name, std::string value) {
  program_.auditor().AddValue(name, std::move(value));
}

void ManagerImpl::AddToTally(size_t place, std::span<const int64_t> values) {
  if (place > tally_.size() || values.size() > tally_.size() - place) {
    return ReportError(Error(kBadArgument, "the tally has only ", tally_.size(), " numbers"));
  }
  std::ranges::transform(values, std::span(tally_).subspan(place),
                         tally_.begin() + static_cast<ptrdiff_t>(place), std::plus());
}

absl::Status ManagerImpl::step_status() const {
  const std::shared_ptr<OpenStep> step = open_step();
  return step == nullptr ? absl::OkStatus() : step->status();
}

StepInfo ManagerImpl::step() const {
  const MutexLock lock(mutex_);
  return step_;
}

absl::StatusOr<StepOutcome> ManagerImpl::Commit() {
  const ProgramActivity::Call waiting(activity_);
  if (keeper_.has_value()) AwaitContributions().IgnoreError();  // The vote will say it.
  if (keeper_.has_value()) keeper_->Cancel();
  std::optional<OpenStep::Result> own = CloseStep();
  if (!own.has_value()) return NoOpenStep("Commit");
  const QuorumSession* session = driver_.executor().session();
  if (own->evidence.choice == protocol::Choice::kFailed && session != nullptr) {
    own->error = session->Explain(own->error);
  }
  Auditor& auditor = program_.auditor();
  own->evidence.digest = auditor.HashValues();
  own->evidence.tally = tally_;
  if (!assigned_.read_only) own->evidence.snapshot.wish = driver_.executor().WishForSnapshot();
  // With a window, what is left for the next is known only once that has been hashed.
  if (!assigned_.read_only && !audits_window_)
    own->evidence.affordable_kib = auditor.AffordableKib();

  // The thread that watches for signals may not have run yet.
  if (signals_.has_value() && IsDrainingForSignal()) Leave();
  Answer answer = driver_.Call(*std::move(own));
  if (!answer.outcome.committed) RETURN_IF_ERROR(driver_.shards().loss());
  RETURN_IF_ERROR(answer.status);
  if (answer.outcome.committed && !assigned_.read_only) {
    if (assigned_.keepable) assigned_.is_leader = step().is_leader;
    for (const auto& hook : commit_hooks_) hook(assigned_, answer.outcome);
  }
  return std::move(answer.outcome);
}

absl::Status ManagerImpl::AwaitChange(absl::Duration timeout) {
  if (open_step() != nullptr) {
    return Error(kBadArgument, "AwaitChange is for between steps; Commit first");
  }
  const ProgramActivity::Call waiting(activity_);
  // The end of the replica is a change too, of which StartStep tells.
  const Answer answer = driver_.Call(call::AwaitChange{timeout});
  return answer.dismissal.ok() ? answer.status : absl::OkStatus();
}

absl::Status ManagerImpl::Abandon(const absl::Status& reason, std::optional<bool> whole) {
  using enum call::Abandon::Whole;
  const ProgramActivity::Call waiting(activity_);
  call::Abandon abandon = {.reason = reason.ok() ? Error(kAborted, "its program gave up") : reason};
  if (whole.has_value()) abandon.whole = *whole ? kYes : kNo;
  driver_.Post({Request::Kind::kStop, abandon.reason});
  // Its siblings may be waiting for this shard in a collective of their own.
  shards::ShardGroup& shards = driver_.shards();
  std::jthread timer([this, &shards, why = abandon.reason](const std::stop_token& stop) {
    if (!shards.alone() && SleepFor(heartbeat_timeout_, stop)) shards.Lose(why);
  });
  if (const std::shared_ptr<OpenStep> step = open_step()) {
    step->Veto(abandon.reason);
    if (keeper_.has_value()) keeper_->Cancel();
    CloseStep();
    abandon.in_step = true;
  }
  bool begun = false;
  const Answer answer = driver_.Call(abandon, [&] {
    begun = true;
    timer.request_stop();
  });
  // A replica that was over already has had nothing to save.
  return begun && shards.loss().ok() ? answer.status : absl::OkStatus();
}

void ManagerImpl::StopJob(const absl::Status& reason) {
  stop_.Update(reason.ok() ? Error(kAborted, "the program has stopped the job") : reason);
}

void ManagerImpl::SetShrinkOnly(bool shrink_only) {
  driver_.Post({shrink_only ? Request::Kind::kShrinkOnly : Request::Kind::kAllowJoiners});
}

void ManagerImpl::SetSlack(absl::Duration slack) { slack_ = std::max(slack, absl::ZeroDuration()); }

absl::Status ManagerImpl::Finish(bool audit) {
  Answer answer = Begin({.kind = StepKind::kFinish}, audit);
  if (answer.step.has_value()) Show(*std::move(answer.step));
  if (!answer.holds_final_state) return answer.status;
  signals_.reset();
  return absl::OkStatus();
}

void ManagerImpl::WatchSignals() {
  if (signals_.has_value()) signals_->Renew();
  if (signals_.has_value() || options_.drain_on_sigterm == false) return;
  const auto on_first = [this](int signal) {
    LogInfo(options_.replica, " has got SIG", sigabbrev_np(signal),
            ", and leaves at the next step boundary",
            signal == SIGINT ? "; press Ctrl-C again to end it at once" : "");
    Leave();
  };
  const auto on_second = [this] { driver_.shards().Lose(Error(kAborted, "it was interrupted")); };
  signals_.emplace(StopSignalWatch::Callbacks{on_first, on_second});
}

void ManagerImpl::Show(StepInfo step) {
  step.shard = options_.shard;
  const MutexLock lock(mutex_);
  step_ = std::move(step);
}

std::optional<OpenStep::Result> ManagerImpl::CloseStep() {
  keeper_.reset();
  const std::shared_ptr<OpenStep> step = open_step();
  if (step == nullptr) return std::nullopt;
  OpenStep::Result result = step->Close();
  activity_.set_open_step(nullptr);
  return result;
}

}  // namespace stayline
