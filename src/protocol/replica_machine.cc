#include "protocol/replica_machine.h"

#include <utility>

#include "base/status.h"
#include "protocol/bad_samples.h"
#include "protocol/checks.h"

namespace stayline::protocol {

ReplicaMachine::ReplicaMachine(const Options& options, const std::function<uint64_t()>& draw_nonce)
    : timeout_(options.timeout),
      audit_steps_(options.audit_steps),
      draw_nonce_(draw_nonce),
      rules_(options.identity, options.max_vetoes),
      membership_(sequence_, rules_),
      voting_(sequence_, rules_, timing_, membership_),
      writing_(sequence_, options.identity.shard_count, options.timeout),
      saving_(sequence_, rules_, membership_, writing_),
      restoring_(sequence_, rules_, timing_, draw_nonce),
      ending_(sequence_, rules_, membership_, saving_, options.timeout),
      joining_({sequence_, rules_, membership_, voting_, saving_, restoring_, ending_},
               options.timeout, draw_nonce),
      step_{.number = rules_.version()->step,
            .members = {rules_.name()},
            .shard_count = options.identity.shard_count} {
  rules_.SetCheckpoints(options.checkpoints);
}

std::vector<Action> ReplicaMachine::OnReport(Report report, const Now& now) {
  sequence_.SetTime(now);
  std::visit(
      [&](auto& content) {
        if constexpr (requires { this->On(content); }) {
          On(content);
        } else {
          sequence_.OnResult(report);
        }
      },
      report);
  return sequence_.TakeActions();
}

std::vector<Action> ReplicaMachine::OnWake(const Now& now) {
  sequence_.SetTime(now);
  sequence_.Wake();
  return sequence_.TakeActions();
}

void ReplicaMachine::OnMessage(const Downward& message, absl::Time now) {
  const auto* revoked = std::get_if<Revoked>(&message);
  if (revoked != nullptr && revoked->late) timing_.OnLeftOut();
  Notified().OnMessage(message, now);
}

void ReplicaMachine::OnHeartbeatDue(bool waits, absl::Time now) {
  Heartbeat heartbeat = rules_.MakeHeartbeat();
  heartbeat.pace = timing_.Sample(waits, rules_.slack(), now);
  heartbeat.pace->timeout = timeout_ + rules_.slack();
  membership_.Send(heartbeat);
}

void ReplicaMachine::On(const call::Open& call) {
  membership_.AwaitWelcome(call.timeout, [this](const absl::Status& welcomed) {
    Return({.status = welcomed, .dismissal = welcomed});
  });
}

void ReplicaMachine::On(const call::SetInitialStep& call) {
  rules_.LoadedCheckpoint(call.step, draw_nonce_());
  step_.number = call.step;
  Return({});
}

void ReplicaMachine::On(call::Introduce& call) {
  if (const absl::Status fit = CheckSize(call.layout); !fit.ok()) return Return({fit});
  introduced_ = true;
  saving_.SetPlaces(std::move(call.folders), call.store);
  voting_.SetTallySize(call.tally_size);
  max_skipped_samples_ = call.max_skipped_samples;
  if (max_skipped_samples_.has_value()) rules_.SetAssignsSamples();
  if (call.awaits_first_replica && rules_.version()->step == 0) rules_.AwaitFirstReplica();
  membership_.Send(rules_.Describe(std::move(call.layout), std::move(call.shards)));
  Return({});
}

void ReplicaMachine::On(const call::Start& call) {
  saving_.DropSnapshot();
  intent_ = call.intent;
  early_verdict_.reset();
  partly_averaged_ = false;
  timing_.OnStart(intent_.kind, sequence_.now());
  rules_.SetSlack(call.slack);
  rules_.SetLossPolicy(call.on_loss);
  ending_.set_whole(call.whole && !intent_.read_only());
  if (intent_.kind == StepKind::kFinish) sequence_.Do(action::MarkFinishing{});
  if (!call.stop.ok() && !intent_.read_only()) return StopJob(call.stop);
  joining_.Join(intent_, [this](const absl::Status& joined) {
    if (intent_.kind == StepKind::kFinish) return VoteToFinish(joined);
    joined.ok() ? PlanStep() : Return({joined});
  });
}

void ReplicaMachine::PlanStep() {
  const QuorumId before = step_.quorum;
  step_ = rules_.Plan(intent_);
  step_.membership_changed = step_.quorum != before;
  runs_in_ = membership_.quorum().id;
  if (step_.read_only) {
    // A program resumes at the top of its loop, and may yet act on this step's result.
    saving_.Invalidate();
    return OpenStep();
  }
  skips_.clear();
  const bool has_sampler = max_skipped_samples_.has_value();
  sequence_.Do(action::MarkStepBegun{step_.number, has_sampler, step_.trial.has_value()});
  const Quorum& quorum = membership_.quorum();
  const bool searched = !quorum.stop.empty() || !quorum.bad_samples.empty() || step_.trial;
  if (!has_sampler || !searched || step_.number != quorum.version.step) return SaveAndOpenStep();
  sequence_.Run(action::DescribeSamples{step_.number, quorum.bad_samples, step_.trial},
                [this](const result::Samples& samples) { ReviewSamples(samples); });
}

void ReplicaMachine::ReviewSamples(const result::Samples& samples) {
  if (!samples.status.ok()) return Return({samples.status});
  absl::StatusOr<std::vector<std::string>> skips =
      ReviewBadSamples(membership_.quorum(), samples, *max_skipped_samples_);
  if (skips.ok()) {
    skips_ = *std::move(skips);
    rules_.SetShareSize(samples.share_size);
    return SaveAndOpenStep();
  }
  voting_.Audit([this, reason = skips.status()](const absl::Status& audited) {
    if (!audited.ok()) return Return({audited});
    if (rules_.slot().has_value()) rules_.AcceptStop();
    StopJob(reason);
  });
}

void ReplicaMachine::SaveAndOpenStep() {
  if (audit_steps_ > 0 && step_.number % audit_steps_ == 0) rules_.RequestAudit();
  saving_.BeforeStep(
      step_, [this](const absl::Status& saved) { saved.ok() ? OpenStep() : Return({saved}); });
}

void ReplicaMachine::OpenStep() {
  timing_.OnStart(intent_.kind, sequence_.now());
  const Restoring::Origin origin = restoring_.TakeOrigin();
  step_.healed = origin != Restoring::Origin::kNone;
  step_.resumed = origin == Restoring::Origin::kCheckpoint;
  Return({.step = step_,
          .moved = rules_.keeping(),
          .audits_window = rules_.audit_window(intent_).size > 0,
          .retries_non_finite = voting_.found_non_finite()});
}

void ReplicaMachine::StopJob(const absl::Status& reason) {
  membership_.AnnounceStop(step_.number, runs_in_, reason);
  membership_.ExitQuorum(reason);
  ending_.Retire(ReturnStatus());
}

void ReplicaMachine::On(const call::SettleContributions& call) {
  partly_averaged_ = call.partly_averaged;
  if (call.failure.ok() && call.keepable && call.makes_up) return BeginMakingUp(call.whole);
  if (call.failure.ok() || !call.keepable) return ReturnStepAsItIs({});
  // The state stays as it is, so a joiner may heal to the end, and be in the next quorum.
  sequence_.Do(action::BreakOff{std::string(call.failure.message())});
  voting_.VoteNo(intent_, call.failure, [this](const Verdict& verdict) { KeepStep(verdict); });
}

void ReplicaMachine::KeepStep(const Verdict& verdict) {
  // If all ballots have come then nobody is lost, and they say why the step has failed.
  absl::Status& reason = early_verdict_.emplace(verdict).outcome.reason;
  if (verdict.counted || !IsLoss(reason)) return Return({reason});
  const Intent underway = {.assigned_by = step_.quorum, .underway = true};
  joining_.Join(underway, [this, &reason](const absl::Status& joined) {
    if (!joined.ok()) {
      reason = WithSuffix(reason, "; the step is not kept: ", joined.message());
      return Return({reason});
    }
    sequence_.Log(LogLevel::kInfo, rules_.name().text, " keeps step ", step_.number.value(),
                  " after ", reason.message());
    early_verdict_.reset();
    runs_in_ = membership_.quorum().id;
    ReturnStepAsItIs({.moved = true});
  });
}

void ReplicaMachine::BeginMakingUp(bool whole) {
  const auto go_on = [this](const absl::Status& saved) {
    saved.ok() ? ReturnStepAsItIs({.makes_up = true}) : Return({saved});
  };
  if (membership_.quorum().members.size() > 1) return go_on(absl::OkStatus());
  saving_.SaveAsSurvivor(whole, /*samples_suspect=*/step_.members.size() > 2, go_on);
}

void ReplicaMachine::ReturnStepAsItIs(action::Return answer) {
  answer.step = rules_.keeping() ? rules_.DescribeKept(step_) : step_;
  answer.partly_averaged = partly_averaged_;
  step_.is_leader = answer.step->is_leader;
  Return(std::move(answer));
}

void ReplicaMachine::On(call::Commit& call) {
  if (early_verdict_.has_value()) return CloseStep(*std::exchange(early_verdict_, std::nullopt));
  Evidence& evidence = call.evidence;
  if (rules_.on_loss() == LossPolicy::kMakeUp) evidence.speed = timing_.speed().speed();
  if (rules_.keeping()) evidence.compute_us = 0;
  if (evidence.choice != Choice::kYes) saving_.DropSnapshot();
  if (!saving_.has_snapshot()) return Vote(std::move(call));
  saving_.AwaitSnapshot([this, call] { Vote(call); });
}

void ReplicaMachine::Vote(call::Commit own) {
  if (!step_.read_only) saving_.AddTo(own.evidence);
  voting_.Vote(intent_, std::move(own), step_.trial.has_value(),
               [this](const Verdict& verdict) { CloseStep(verdict); });
}

void ReplicaMachine::CloseStep(const Verdict& verdict) {
  const StepOutcome& outcome = verdict.outcome;
  saving_.AfterVote(verdict);
  RecordOutcome(verdict);
  const bool trained = outcome.committed && !step_.read_only;
  timing_.OnEnd(trained ? std::optional(runs_in_) : std::nullopt, sequence_.now());
  // Any other stop may have a state to save, which is whole only at the start of the next step.
  if (verdict.finding == Verdict::Finding::kNoMajority) {
    return membership_.Depart(false, [this, reason = outcome.reason](auto&) { Return({reason}); });
  }
  if (!outcome.committed) rules_.DropStep();
  if (trained) ending_.set_whole(false);
  Return(
      {.status = IsMisuse(outcome.reason) ? outcome.reason : absl::OkStatus(), .outcome = outcome});
}

void ReplicaMachine::RecordOutcome(const Verdict& verdict) {
  const StepOutcome& outcome = verdict.outcome;
  if (outcome.committed && step_.read_only) return;
  if (outcome.committed) {
    sequence_.Do(action::MarkCommitted{Step(step_.number + 1)});
    for (std::string& skip : std::exchange(skips_, {})) {
      const Event event = {.kind = Event::Kind::kSkip,
                           .step = step_.number,
                           .quorum = runs_in_,
                           .reason = std::move(skip)};
      sequence_.Do(action::Record{event, step_.is_leader});
    }
  } else if (verdict.finding == Verdict::Finding::kNone && !step_.trial.has_value()) {
    sequence_.Log(LogLevel::kInfo, rules_.name().text, " will retry ",
                  step_.read_only ? "a read-only step at " : "", "step ", step_.number.value(),
                  ": ", outcome.reason.message());
  }
  sequence_.Do(
      action::Record{{.kind = outcome.committed ? Event::Kind::kCommit : Event::Kind::kAbort,
                      .step = step_.number,
                      .quorum = runs_in_,
                      .participants = static_cast<int>(outcome.contributors.size()),
                      .reason = std::string(outcome.reason.message())}});
}

// An empty step, which commits only once every member has healed and passed the audit.
void ReplicaMachine::VoteToFinish(const absl::Status& joined) {
  if (!joined.ok()) {
    if (!ending_.holds_final_state()) return Return({joined});
    // The vote has reached others and not this replica, so one of those has saved and leads.
    step_.is_leader &= !saving_.has_folder();
    return Return({.step = step_});
  }
  sequence_.Do(action::BeginFinish{});
  step_ = rules_.Plan(intent_);
  const AuditScope scope = ending_.whole() ? AuditScope::kWindow : AuditScope::kDeclined;
  voting_.Vote(intent_, {.evidence = {.scope = scope}}, false, [this](const Verdict& verdict) {
    const auto end = [this](const absl::Status& status) { Return({status, step_}); };
    if (IsMisuse(verdict.outcome.reason)) return end(verdict.outcome.reason);
    if (verdict.somebody_trains) return ending_.LeaveToOthers(end);
    if (!verdict.quorum_ends) return ending_.FinishJob(step_, end);
    joining_.JoinAgain([this](const absl::Status& again) { VoteToFinish(again); });
  });
}

void ReplicaMachine::On(const call::AwaitChange& call) {
  membership_.AwaitChange(call.timeout, ReturnStatus());
}

void ReplicaMachine::On(const call::Abandon& call) {
  using enum call::Abandon::Whole;
  saving_.DropSnapshot();
  ending_.set_whole(introduced_ &&
                    (call.whole == kIfAtStepStart ? ending_.whole() : call.whole == kYes));
  membership_.OnRequest({Request::Kind::kStop, call.reason});
  // The step's samples may be to blame, and no vote is going to say so.
  const absl::Status veto = VetoFor(call.reason);
  if (call.in_step && rules_.slot().has_value() && !MayPass(veto)) rules_.CountVeto(intent_, veto);
  membership_.ExitQuorum(call.reason);
  ending_.Abandon(ReturnStatus());
}

void ReplicaMachine::On(const call::Close& call) {
  rules_.ExitQuorum("its program ended");
  if (!call.takes_actions) writing_.Cancel();
  membership_.Depart(false, ReturnStatus());
}

void ReplicaMachine::Return(action::Return answer) {
  if (membership_.departed()) answer.dismissal = rules_.dismissal();
  answer.holds_final_state = ending_.holds_final_state();
  if (answer.dismissal.ok()) return sequence_.Do(std::move(answer));
  saving_.CompleteWrite([this, answer] { sequence_.Do(answer); });
}

Then<absl::Status> ReplicaMachine::ReturnStatus() {
  return [this](const absl::Status& status) { Return({status}); };
}

}  // namespace stayline::protocol
