// A replica's training thread.

#include "tests/simulation/replica.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/hash.h"
#include "stayline/errors.h"

namespace stayline::simulation {

using protocol::Choice;
using protocol::Member;
using protocol::StepKind;
using Finding = protocol::Verdict::Finding;

void Replica::Run() {
  static constexpr std::array kPhases = {
      &Replica::StartStep, &Replica::AwaitQuorum, &Replica::Connect,
      &Replica::Heal,      &Replica::Compute,     &Replica::Reduce,
      &Replica::Vote,      &Replica::AwaitTurn,   &Replica::Write};
  for (Phase before = Phase::kEnded; alive() && before != phase_;) {
    // Another thread keeps the step, while the training thread computes or hangs.
    if (keeping_ && phase_ == Phase::kComputing && !rules_.revocation().ok()) {
      EndTerm(std::string(rules_.revocation().message()));
      continue;
    }
    const bool mending = keeping_ && phase_ < Phase::kComputing;
    if (scheduler_.now() < std::max(mending ? 0 : hung_until_, busy_until_)) return;
    before = phase_;
    (this->*kPhases[static_cast<size_t>(phase_)])();
  }
}

void Replica::Enter(Phase phase, Millis busy) {
  phase_ = phase;
  busy_until_ = scheduler_.now() + busy;
  deadline_ = busy_until_ + world_.scenario.timeout;
  if (busy > 0) scheduler_.At(busy_until_, [this] { Do([] {}); });
}

protocol::Intent Replica::NextIntent() const {
  const Scenario& scenario = world_.scenario;
  if (!rules_.version().has_value()) return {};
  const Step step = rules_.version()->step;
  if (scenario.validate_every > 0 && step % scenario.validate_every == 1 && validated_ != step) {
    return {.kind = StepKind::kReadOnly};
  }
  return {.kind = scenario.last_step > 0 && step >= scenario.last_step ? StepKind::kFinish
                                                                       : StepKind::kTrain};
}

void Replica::StartStep() {
  intent_ =
      keeping_ ? protocol::Intent{.assigned_by = step_.quorum, .underway = true} : NextIntent();
  if (rules_.slot().has_value()) {
    const absl::Status fit = rules_.CheckSlot(intent_);
    if (fit.ok() && !intent_.read_only() && rules_.audit_is_due()) {
      intent_ = {.kind = StepKind::kAudit};
      PostToAll([](Inbox& inbox) { inbox.gradients.emplace_back(); });
      return CastBallot(Choice::kYes);
    }
    return fit.ok() ? OpenStep() : EndTerm(std::string(fit.message()));
  }
  if (rules_.leaving() || !rules_.dismissal().ok()) return HandOver(Ending::kLeaves);
  Tell(rules_.Ask(intent_));
  Enter(Phase::kAsking);
}

void Replica::AwaitQuorum() {
  if (!rules_.slot().has_value()) {
    if (rules_.leaving() || !rules_.dismissal().ok()) {
      Tell(rules_.StopAsking());
      return keeping_ ? GiveUpKeeping() : HandOver(Ending::kLeaves);
    }
    if (!rules_.declined().ok()) return GiveUpKeeping();
    if (rules_.waiting().standby) deadline_ = scheduler_.now() + world_.scenario.timeout;
    if (scheduler_.now() < deadline_) return;
    Tell(rules_.StopAsking());
    return keeping_ ? GiveUpKeeping() : HandOver(Ending::kWaitsOn);
  }
  if (keeping_ && !rules_.CheckCanKeep(step_.quorum).ok()) {
    world_.Reach("too few contributors are left to keep a step");
    EndTerm("it cannot keep its step there");
    Tell(rules_.StopAsking());
    if (alive()) GiveUpKeeping();
    return;
  }
  if (keeping_) serving_.reset();
  if (!keeping_ && world_.checkpoint.has_value() &&
      world_.checkpoint->first > quorum().version.step) {
    world_.Reach("a checkpoint is loaded");
    EndTerm("it has a newer checkpoint");
    Tell(rules_.StopAsking());
    if (!alive()) return;
    model_ = world_.checkpoint->second;
    rules_.LoadedCheckpoint(world_.checkpoint->first, scheduler_.Nonce());
    world_.checker.OnHeld(this, world_.checkpoint->first);
    return world_.checker.OnVersion(*rules_.version(), model_);
  }
  round_ = ballots_ = 0;
  PostToAll([](Inbox& inbox) { inbox.connected = true; });
  Enter(Phase::kConnecting);
}

void Replica::Connect() {
  if (!Await([](const Inbox& inbox) { return inbox.connected; }, &Inbox::votes_closed)) return;
  if (keeping_)
    return Enter(Phase::kComputing, std::max<Millis>(computed_at_ - scheduler_.now(), 0));
  if (rules_.slot()->self().holds) serving_ = quorum().id;
  first_half_.reset();
  healing_from_ = rules_.version();
  Enter(serving_ ? Phase::kBetween : Phase::kHealing, serving_ ? 0 : scheduler_.Between(1, 30));
}

// In two halves, each read from a holder's live state; so a source that has moved on would show.
void Replica::Heal() {
  std::vector<const Member*> holders;
  for (const Member& member : quorum().members) {
    if (member.holds) holders.push_back(&member);
  }
  const Member& holder = *holders[scheduler_.Nonce() % holders.size()];
  const Replica& source = *world_.replicas[holder.name.text[0] - 'a'];
  if (source.serving_ != quorum().id || scheduler_.now() < source.frozen_until_) {
    Await([](const Inbox&) { return false; }, &Inbox::votes_closed);
    if (phase_ != Phase::kHealing && !rules_.version()) world_.Reach("a heal leaves no version");
    return;
  }
  if (!first_half_.has_value()) {
    first_half_ = source.model_;
    if (rules_.MustStage()) {
      world_.Reach("a heal is staged");
    } else {
      rules_.BeginOverwrite();
      model_.weights = scheduler_.Nonce();
    }
    return Enter(Phase::kHealing, scheduler_.Between(1, 60));
  }
  model_ = source.model_;
  model_.weights = first_half_->weights;
  model_.damage = std::max(model_.damage, first_half_->damage);
  rules_.Healed();
  if (!rules_.revocation().ok()) world_.Reach("a heal outlasts its quorum");
  Checker::OnHeal(healing_from_, *rules_.version());
  world_.checker.OnVersion(*rules_.version(), model_);
  world_.checker.OnHeld(this, rules_.version()->step);
  Enter(Phase::kBetween);
}

void Replica::OpenStep() {
  step_ = rules_.Plan(intent_);
  if (intent_.kind == StepKind::kTrain) {
    last_step_ = {step_.number, step_.number, true};
    if (step_.trial.has_value()) world_.Reach("some samples are tried by themselves");
    if (!quorum().stop.empty()) {
      rules_.AcceptStop();
      rules_.Stop(absl::AbortedError(quorum().stop));
      return EndTerm(quorum().stop);
    }
  }
  keeping_ = step_.keepable;
  gradient_.reset();
  if (keeping_ && rules_.keeping()) world_.Reach("a replica begins a step that others keep");
  if (world_.scenario.await_first && step_.number == 0 &&
      !world_.first_weights.contains(model_.weights)) {
    throw Violation("G10: the job starts from other weights than those of replica 0");
  }
  const bool due = step_.number % 8 == 7 || quorum().save_step == step_.number;
  if (world_.scenario.checkpoints && step_.is_leader && due && rules_.audited()) Save();
  if (step_.trial.has_value()) {
    SampleRange share = {step_.trial->shares, step_.trial->share, 0, kSamples};
    rules_.SetShareSize(std::ssize(model_.assigner.IndicesOf(share, step_.number)));
  }
  const int stretch = scheduler_.Chance(world_.odds.long_step) ? 20 : 1;
  const Millis span = stretch * scheduler_.Between(10, world_.scenario.longest_step);
  Enter(Phase::kComputing, stretch > 1 ? world_.Lasting(span) : span);
  computed_at_ = busy_until_;
}

void Replica::GiveUpKeeping() {
  keeping_ = false;
  serving_.reset();
  rules_.DropStep();
  Enter(Phase::kBetween, std::max<Millis>(computed_at_ - scheduler_.now(), 1));
}

bool Replica::MeetsBadSample(const Gradient& gradient) const {
  return !world_.cured && ((gradient.samples >> kBadSample) & 1) != 0;
}

void Replica::Compute() {
  if (gradient_.has_value()) {
    world_.Reach("a gradient is reduced again");
  } else {
    gradient_ = {.from_weights = model_.weights};
    if (intent_.kind == StepKind::kTrain && !scheduler_.Chance(world_.odds.hand_back)) {
      for (const int64_t sample : model_.assigner.Assign(step_).indices) {
        gradient_->samples |= uint64_t{1} << sample;
      }
      if (scheduler_.Chance(world_.odds.nan)) gradient_->nan_at = scheduler_.Between(1, 60);
    }
  }
  using Poison = Scenario::Poison;
  const Poison poison = MeetsBadSample(*gradient_) ? world_.scenario.poison : Poison::kNone;
  if (poison == Poison::kCrash) return Crash(false);
  if (poison == Poison::kNan) gradient_->nan_at = 1;
  const Gradient gradient = *gradient_;
  samples_ = std::popcount(gradient.samples);
  if (intent_.kind == StepKind::kFinish) return CastBallot(Choice::kYes);
  if (poison == Poison::kVeto || scheduler_.Chance(world_.odds.veto)) {
    rules_.CountVeto(intent_, absl::AbortedError("vetoed"));
    if (rules_.leaving()) world_.Reach("a replica gives up after its vetoes");
    return CastBallot(Choice::kVeto);
  }
  PostToAll([gradient](Inbox& inbox) { inbox.gradients.push_back(gradient); });
  Enter(Phase::kReducing);
}

void Replica::Reduce() {
  const auto arrived = [this](const Inbox& inbox) { return std::ssize(inbox.gradients) > round_; };
  if (std::ranges::any_of(quorum().members, [&](const Member& member) {
        return !arrived(From(member)) && From(member).group_closed;
      })) {
    return CastBallot(Choice::kFailed);
  }
  if (Await(arrived, &Inbox::group_closed)) CastBallot(Choice::kYes);
}

// Each member searches its own part of the average.
protocol::GradientState Replica::SearchGradient() {
  if (intent_.kind == StepKind::kTrain && gradient_->nan_at != 0) {
    return protocol::GradientState::kOwnNotFinite;
  }
  const auto has_nan_here = [this](const Member& member) {
    const uint64_t at = From(member).gradients[round_].nan_at;
    return at != 0 && at % quorum().members.size() == static_cast<size_t>(rules_.slot()->rank);
  };
  return intent_.kind == StepKind::kTrain && std::ranges::any_of(quorum().members, has_nan_here)
             ? protocol::GradientState::kNotFinite
             : protocol::GradientState::kFinite;
}

void Replica::CastBallot(Choice choice, protocol::AuditScope scope) {
  keeping_ &= choice == Choice::kFailed;
  const protocol::AuditWindow window = rules_.audit_window(intent_);
  const bool hashed = scope == protocol::AuditScope::kWhole ||
                      (model_.damage - window.offset) % kStateBytes < window.size;
  protocol::Evidence evidence = {.samples = samples_,
                                 .digest = hashed ? model_.damage : 0,
                                 .affordable_kib = static_cast<uint32_t>(scheduler_.Between(0, 9)),
                                 .choice = choice,
                                 .scope = scope,
                                 .saves_next = world_.scenario.checkpoints &&
                                               intent_.kind == StepKind::kTrain &&
                                               step_.is_leader && step_.number % 8 == 6};
  if (choice == Choice::kYes) {
    evidence.gradient = SearchGradient();
    world_.checker.OnFinishedWork(round(), name_, model_.damage);
  }
  if (choice != Choice::kYes || intent_.kind == StepKind::kFinish) {
    PostToAll([](Inbox& inbox) { inbox.group_closed = true; });
  }
  const protocol::Ballot ballot = rules_.Vote(intent_, evidence);
  for (const Member& member : quorum().members) {
    if (member.name != name_ && scheduler_.Chance(world_.odds.lost_ballot)) {
      world_.Reach("a ballot reaches only some");
      Post(member, [](Inbox& inbox) { inbox.group_closed = inbox.votes_closed = true; });
      From(member).cut = true;
    }
    Post(member, [ballot](Inbox& inbox) { inbox.ballots.push_back(ballot); });
  }
  Enter(Phase::kVoting);
}

void Replica::Vote() {
  if (!Await([this](const Inbox& inbox) { return std::ssize(inbox.ballots) > ballots_; },
             &Inbox::votes_closed)) {
    return;
  }
  serving_.reset();
  keeping_ = false;
  const bool kept = rules_.keeping();
  std::vector<protocol::Ballot> ballots;
  for (const Member& member : quorum().members) ballots.push_back(From(member).ballots[ballots_]);
  ++ballots_;
  const protocol::Verdict verdict = rules_.OnBallots(ballots);
  if (verdict.finding == Finding::kNeedsAudit) {
    return CastBallot(Choice::kYes, protocol::AuditScope::kWhole);
  }
  OnFindings(verdict);
  if (verdict.outcome.committed) Apply(verdict.outcome);
  if (verdict.outcome.committed && kept) world_.Reach("a kept step commits");
  ++round_;
  if (intent_.kind == StepKind::kFinish && (verdict.somebody_trains || !verdict.quorum_ends)) {
    ResetConnections();
    return verdict.somebody_trains ? Depart(false) : HandOver(Ending::kFinishes);
  }
  if (verdict.quorum_ends) return EndTerm(std::string(verdict.outcome.reason.message()));
  Enter(Phase::kBetween, scheduler_.Between(0, 3));
}

void Replica::OnFindings(const protocol::Verdict& verdict) {
  in_doubt_ = verdict.finding == Finding::kNoMajority;
  if (in_doubt_) world_.Reach("replicas differ with no majority");
  if (verdict.finding == Finding::kDamage) {
    world_.Reach(verdict.job_stops ? "a replica is damaged again" : "damage is found");
  }
  if (verdict.finding == Finding::kNotFinite) {
    world_.Reach(verdict.job_stops ? "a NaN persists" : "a NaN costs a retry");
  }
  if (verdict.job_stops) rules_.Stop(verdict.outcome.reason);
  if (verdict.states_differ() && intent_.kind == StepKind::kAudit) {
    world_.Reach("damage is found before a save");
  }
}

void Replica::Apply(const StepOutcome& outcome) {
  failures_in_a_row_ = 0;
  if (intent_.kind == StepKind::kFinish) return world_.checker.OnTrusted(round(), "the end");
  if (intent_.kind == StepKind::kAudit) return world_.checker.OnTrusted(round(), "a checkpoint");
  if (round_ == 0 && !intent_.read_only() && !rules_.slot()->self().holds) {
    world_.checker.OnTrusted(round(), "a joiner's first step");
  }
  std::vector<Gradient> gradients;
  for (const Member& member : quorum().members) {
    const std::vector<Gradient>& sent = From(member).gradients;
    gradients.push_back(round_ < std::ssize(sent) ? sent[round_] : Gradient());
  }
  world_.checker.OnCommit(round(), quorum(), gradients, model_);
  if (intent_.read_only()) {
    if (quorum().one_step) world_.Reach("some sit out a read-only step");
    validated_ = step_.number;
    return;
  }
  const int64_t epoch = model_.assigner.position().epoch();
  model_.assigner.Advance(step_, outcome);
  model_.seen = Checker::CountSamples(model_.seen, gradients, model_.assigner.position(),
                                      model_.assigner.position().epoch() > epoch);
  if (!step_.skipped.empty()) world_.Reach("a bad sample is skipped");
  world_.skipped |= model_.assigner.position().skipped().contains(kBadSample);
  last_step_ = {rules_.version()->step, step_.number, false};
  world_.checker.OnHeld(this, rules_.version()->step);
  model_.weights = Hash(std::as_bytes(std::span(gradients)), model_.weights);
  world_.checker.OnVersion(*rules_.version(), model_);
  scheduler_.Trace(name_.text, " commits step ", step_.number.value());
  ++commits_;
  ++world_.commits;
}

bool Replica::Await(const std::function<bool(const Inbox&)>& what, bool Inbox::* closed) {
  protocol::FailureReport failure = {.quorum = quorum().id};
  bool done = true;
  bool lost = false;
  for (const Member& member : quorum().members) {
    const Inbox& inbox = From(member);
    if (inbox.unreachable) failure.unreachable.push_back(member.name);
    if (inbox.dead) failure.dead.push_back(member.name);
    if (what(inbox)) continue;
    done = false;
    lost |= inbox.*closed;
    if (scheduler_.now() >= deadline_ && phase_ >= Phase::kReducing) {
      failure.late.push_back(member.name);
    }
  }
  if (!rules_.revocation().ok()) {
    EndTerm(std::string(rules_.revocation().message()));
    return false;
  }
  if (done) return true;
  if (lost || scheduler_.now() >= deadline_ || !failure.unreachable.empty()) {
    keeping_ &= failure.late.empty();
    EndTerm("a peer was lost or late", std::move(failure));
  }
  return false;
}

void Replica::EndTerm(const std::string& reason, std::optional<protocol::FailureReport> failure) {
  scheduler_.Trace(name_.text, " is out of quorum ", ToString(quorum().id), ": ", reason);
  ResetConnections();
  if (!keeping_) serving_.reset();
  if (!keeping_ && phase_ >= Phase::kComputing) rules_.DropStep();
  rules_.ExitQuorum(reason, std::move(failure));
  const int back_off = ++failures_in_a_row_ > 3 ? 1 << std::min(failures_in_a_row_ - 3, 7) : 0;
  Enter(Phase::kBetween, 1 + back_off);
  if (rules_.leaving() && !rules_.must_save()) Depart(false);
}

}  // namespace stayline::simulation
