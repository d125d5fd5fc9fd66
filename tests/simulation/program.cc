#include "tests/simulation/program.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/hash.h"
#include "stayline/errors.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {

namespace call = protocol::call;
using protocol::Choice;
using protocol::Member;
using protocol::StepKind;
using protocol::action::Return;

bool Program::keeps_step() const {
  if (phase_ == Phase::kInCall) return in_background_;
  return keepable_ && phase_ != Phase::kEnded && !peers_.interruption().ok();
}

bool Program::Advance() {
  if (phase_ == Phase::kInCall || phase_ == Phase::kEnded) return false;
  if (keeps_step()) {
    EndContributions(peers_.interruption());
    return in_background_ = true;
  }
  if (world_.scheduler.now() < busy_until_) return false;
  const Scenario& scenario = world_.scenario;
  switch (phase_) {
    case Phase::kNew:
      Call(call::Open{.timeout = absl::Seconds(5)}, &Program::OnOpened);
      break;
    case Phase::kLoading:
      Call(call::Introduce{.shards = {protocol::Handles()},
                           .folders =
                               std::vector(scenario.checkpoints ? 1 : 0, protocol::Folder::kJob),
                           .awaits_first_replica = replica_.index() > 0 && scenario.await_first,
                           .max_skipped_samples = kSamples,
                           .store = world_.StoreOf(replica_.index())},
           &Program::OnReady);
      break;
    case Phase::kBetween: {
      const protocol::Intent intent = NextIntent();
      const bool finishes = intent.kind == StepKind::kFinish;
      Call(call::Start{.intent = intent, .on_loss = scenario.on_loss},
           finishes ? &Program::OnFinished : &Program::OnStarted);
      break;
    }
    case Phase::kComputing:
      Compute();
      break;
    case Phase::kRegrouping:
      return Regroup();
    default:
      return Reduce();
  }
  return true;
}

void Program::Call(protocol::Report call, Continuation then) {
  phase_ = Phase::kInCall;
  then_ = then;
  replica_.OnShardReport(shard_, std::move(call));
}

void Program::OnReturn(const Return& answer) {
  in_background_ = false;
  (this->*then_)(answer);
}

void Program::Enter(Phase phase, Millis busy) {
  phase_ = phase;
  busy_until_ = world_.scheduler.now() + busy;
  if (busy > 0) replica_.WakeAt(busy_until_);
}

protocol::Intent Program::NextIntent() const {
  const Scenario& scenario = world_.scenario;
  const Step step = model_.step;
  if (scenario.validate_every > 0 && step % scenario.validate_every == 1 && validated_ != step) {
    return {.kind = StepKind::kReadOnly};
  }
  return {.kind = scenario.IsOverAt(step) ? StepKind::kFinish : StepKind::kTrain};
}

void Program::OnOpened(const Return& answer) {
  answer.status.ok() ? Enter(Phase::kLoading, world_.scheduler.Between(0, 200)) : OnError(answer);
}

void Program::OnReady(const Return& /*answer*/) { Enter(Phase::kBetween); }

void Program::OnStarted(const Return& answer) {
  if (!answer.status.ok()) return OnError(answer);
  step_ = *answer.step;
  if (model_.step != step_.number) throw Violation("G1: a step's number is not its state's");
  if (world_.scenario.await_first && step_.number == 0 &&
      !world_.first_weights.contains(model_.weights)) {
    throw Violation("G10: the job starts from other weights than those of replica 0");
  }
  // It has healed to the end, and drops the step that it has just opened.
  if (!step_.read_only && world_.scenario.IsOverAt(step_.number)) {
    validated_ = step_.number;
    return Enter(Phase::kBetween);
  }
  keepable_ = step_.keepable;
  moved_ = answer.moved;
  incomplete_ = moved_ && world_.scenario.on_loss == LossPolicy::kMakeUp;
  partly_averaged_ = false;
  if (!step_.speeds.empty()) world_.Reach("shares follow speed");
  if (!step_.is_leader && peers_.quorum().leader_away) world_.Reach("a step has no leader");
  if (step_.healed && step_.contributes && step_.number > 0 && !step_.read_only &&
      step_.contributors.size() > 1) {
    world_.Reach("a joiner takes a share");
  }
  if (moved_) world_.Reach("a replica begins a step that others keep");
  Scheduler& scheduler = world_.scheduler;
  const int stretch = scheduler.Chance(world_.odds.long_step) ? 20 : 1;
  const int slowdown = replica_.index() == world_.scenario.slow ? 6 : 1;
  const Millis span = stretch * slowdown * scheduler.Between(10, world_.scenario.longest_step);
  Enter(Phase::kComputing, stretch > 1 ? world_.Lasting(span) : span);
  computed_at_ = busy_until_;

  // All shards take the replica's samples, or hand them back.
  gradient_ = {.from_weights = model_.weights};
  if (!step_.read_only && !replica_.hands_back()) {
    Take(model_.assigner.Assign(step_));
    if (scheduler.Chance(world_.odds.nan)) gradient_.nan_at = scheduler.Between(1, 60);
  }
  result_ = {.evidence = {.compute_us = static_cast<uint32_t>(1000 * span)}};
}

void Program::Take(const SampleShare& share) {
  for (const int64_t sample : share.indices) {
    if ((gradient_.samples >> sample & 1) != 0) throw Violation("G7: a member has a sample twice");
    gradient_.samples |= uint64_t{1} << sample;
  }
}

void Program::Compute() {
  if (!result_.error.ok()) return Commit();
  using Poison = Scenario::Poison;
  const bool meets_bad_sample = !world_.cured && ((gradient_.samples >> kBadSample) & 1) != 0 &&
                                shard_ == world_.scenario.shards - 1;
  const Poison poison = meets_bad_sample ? world_.scenario.poison : Poison::kNone;
  if (poison == Poison::kCrash) return replica_.Crash(false);
  if (poison == Poison::kNan) gradient_.nan_at = 1;
  if (poison == Poison::kVeto || world_.scheduler.Chance(world_.odds.veto)) {
    result_.evidence.choice = Choice::kVeto;
    return EndContributions(absl::AbortedError("vetoed"));
  }
  if (incomplete_) return BeginRegrouping();
  if (moved_) world_.Reach("a gradient is reduced again");
  checker().OnSent(round());
  peers_.PostToAll([gradient = gradient_](auto& inbox) { inbox.gradients.push_back(gradient); });
  Enter(Phase::kReducing);
}

bool Program::Reduce() {
  const std::optional<absl::Status> ended =
      peers_.Await([this](const auto& inbox) { return std::ssize(inbox.gradients) > round_; },
                   &Peers::Inbox::group_closed, busy_until_ + world_.scenario.timeout);
  if (ended.has_value()) EndContributions(*ended);
  return ended.has_value();
}

void Program::BeginRegrouping() {
  const Survivors own = {
      .members = {{replica_.name(), gradient_.samples != 0, model_.assigner.Note(step_, true)}},
      .partly_averaged = partly_averaged_};
  peers_.PostToAll([own](auto& inbox) { inbox.note = own; });
  Enter(Phase::kRegrouping);
}

bool Program::Regroup() {
  const std::optional<absl::Status> ended =
      peers_.Await([](const auto& inbox) { return inbox.note.has_value(); },
                   &Peers::Inbox::group_closed, busy_until_ + world_.scenario.timeout);
  if (!ended.has_value()) return false;
  if (!ended->ok()) {
    EndContributions(*ended);
    return true;
  }
  Call(call::SettleContributions{{}, true, partly_averaged_, true, !replica_.hands_back()},
       &Program::OnRegrouped);
  return true;
}

void Program::OnRegrouped(const Return& answer) {
  if (!answer.makes_up) return OnSettled(answer);
  Survivors survivors;
  for (const Member& member : peers_.quorum().members) {
    const Survivors& one = *peers_.From(member).note;
    survivors.members.push_back(one.members[0]);
    survivors.partly_averaged |= one.partly_averaged;
  }
  const absl::StatusOr<SampleShare> share = model_.assigner.MakeUp(step_, survivors);
  incomplete_ = false;
  if (!share.ok()) {
    world_.Reach("a share cannot be made up");
    keepable_ = false;
    return EndContributions(share.status());
  }
  world_.Reach(survivors.partly_averaged ? "lost batches are replayed" : "a lost share is split");
  Take(*share);
  Enter(Phase::kComputing, world_.scheduler.Between(1, world_.scenario.longest_step / 2));
  computed_at_ = busy_until_;
}

void Program::EndContributions(const absl::Status& failure) {
  // Some of the buckets may have got through, if every member has begun to send them.
  partly_averaged_ |= phase_ == Phase::kReducing && world_.scheduler.Chance(30) &&
                      checker().senders(round()) == peers_.quorum().members.size();
  result_.error = failure;
  if (!failure.ok()) peers_.CloseGroup();
  if (!keepable_) return Commit();
  const bool keepable =
      result_.evidence.choice != Choice::kVeto && (failure.ok() || protocol::IsLoss(failure));
  Call(call::SettleContributions{failure, keepable, partly_averaged_}, &Program::OnSettled);
}

void Program::OnSettled(const Return& answer) {
  keepable_ = answer.moved;
  moved_ |= answer.moved;
  partly_averaged_ = answer.partly_averaged;
  if (answer.moved || !answer.status.ok()) result_.error = answer.status;
  if (answer.moved) incomplete_ = world_.scenario.on_loss == LossPolicy::kMakeUp;
  if (!answer.moved && incomplete_) result_.error.Update(absl::AbortedError("it was not made up"));
  if (!answer.moved && !result_.error.ok()) peers_.CloseGroup();
  if (!answer.moved && result_.error.ok()) return Commit();
  Enter(Phase::kComputing, std::max<Millis>(computed_at_ - world_.scheduler.now(), 0));
}

void Program::Commit() {
  protocol::Evidence& evidence = result_.evidence;
  evidence.samples = std::popcount(gradient_.samples);
  evidence.affordable_kib = world_.scheduler.Between(0, 9);
  if (world_.scenario.launchers > 0) {
    using enum protocol::SnapshotWish;
    evidence.snapshot.wish = world_.scheduler.Chance(20) ? kNotYet : kWanted;
  }
  if (result_.error.ok()) {
    evidence.gradient = SearchGradient();
    checker().OnFinishedWork(round(), replica_.name());
  } else {
    evidence.choice = std::max(evidence.choice, Choice::kFailed);
  }
  Call(result_, &Program::OnCommitted);
}

// Each member searches its own part of the average.
protocol::GradientState Program::SearchGradient() {
  using enum protocol::GradientState;
  if (gradient_.nan_at != 0) return kOwnNotFinite;
  const std::vector<Member>& members = peers_.quorum().members;
  const auto has_nan_here = [&](const Member& member) {
    const uint64_t at = peers_.From(member).gradients[round_].nan_at;
    return at != 0 && at % members.size() == static_cast<size_t>(peers_.slot().rank);
  };
  return std::ranges::any_of(members, has_nan_here) ? kNotFinite : kFinite;
}

void Program::OnCommitted(const Return& answer) {
  if (!answer.status.ok()) return OnError(answer);
  if (answer.outcome.committed) Apply(answer.outcome);
  Enter(Phase::kBetween, world_.scheduler.Between(0, 3));
}

void Program::Apply(const StepOutcome& outcome) {
  const protocol::Quorum& quorum = peers_.quorum();
  std::vector<Gradient> gradients;
  for (const Member& member : quorum.members) {
    const std::vector<Gradient>& sent = peers_.From(member).gradients;
    gradients.push_back(round_ < std::ssize(sent) ? sent[round_] : Gradient());
  }
  checker().OnCommit(round(), quorum, gradients, model_);
  ++round_;
  if (step_.read_only) {
    if (quorum.one_step) world_.Reach("some sit out a read-only step");
    validated_ = step_.number;
    return;
  }
  validated_.reset();  // The job may have gone back, and come to that step again.
  if (moved_) world_.Reach("a kept step commits");
  if (world_.scenario.on_loss == LossPolicy::kMakeUp && !world_.hands_back &&
      step_.skipped.empty() && model_.assigner.position().skipped().empty()) {
    Checker::OnWholeBatch(gradients, model_.assigner.Assign(step_).batch_size);
  }
  if (!step_.skipped.empty()) world_.Reach("a bad sample is skipped");
  const Position& position = model_.assigner.position();
  const int64_t epoch = position.epoch();
  model_.assigner.Advance(step_, outcome);
  model_.seen = Checker::CountSamples(model_.seen, gradients, position, position.epoch() > epoch);
  model_.weights = Hash(std::as_bytes(std::span(gradients)), model_.weights);
  model_.step = Step(step_.number + 1);
  world_.skipped |= position.skipped().contains(kBadSample);
  checker().OnVersion(*replica_.rules().version(), model_);
}

void Program::OnFinished(const Return& answer) {
  if (!answer.holds_final_state) return OnError(answer);
  if (world_.scenario.checkpoints) world_.checkers[0].OnFinish(model_.step);
  world_.Reach("the job finishes");
  world_.finished = true;
  Enter(Phase::kEnded);
}

void Program::OnError(const Return& answer) {
  if (!answer.dismissal.ok()) return Enter(Phase::kEnded);
  if (answer.status.code() == kDeadline) return Enter(Phase::kBetween, 1);
  Call(call::Abandon{answer.status}, &Program::OnError);
}

}  // namespace stayline::simulation
