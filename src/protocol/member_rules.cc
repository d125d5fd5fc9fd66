#include "protocol/member_rules.h"

#include <algorithm>
#include <utility>

#include "absl/strings/strip.h"

#include "base/hash.h"
#include "base/overloaded.h"
#include "base/status.h"
#include "protocol/checks.h"
#include "protocol/speed.h"

namespace stayline::protocol {
namespace {

// A program that takes more read-only steps in a row than this may never train again.
constexpr int kMostEndsPutOff = 32;

constexpr const char* kOwnNotFinite = "the gradient has a NaN or an infinity";

SnapshotPlan PlanSnapshots(std::span<const Ballot> ballots, const QuorumSlot& slot) {
  SnapshotPlan plan = {.quorum = slot.quorum->id};
  if (slot.leads()) plan.place = 0;
  const uint32_t leaders = ballots[slot.quorum->leader].snapshot.store;
  std::vector<uint32_t> stores;  // Other than that.
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    const SnapshotVote& vote = ballots[rank].snapshot;
    plan.wish = std::max(plan.wish, vote.wish);
    plan.somebody_saves |= vote.saving != 0;
    if (rank == slot.quorum->leader) continue;
    if (vote.store != 0) {
      if (vote.store == leaders || std::ranges::count(stores, vote.store) > 0) continue;
      stores.push_back(vote.store);
    }
    if (rank == slot.rank) plan.place = plan.copiers;
    ++plan.copiers;
  }
  return plan;
}

}  // namespace

MemberRules::MemberRules(Hello identity, int max_vetoes)
    : identity_(std::move(identity)),
      max_vetoes_(max_vetoes),
      version_(identity_.standing.version),
      audit_(version_.value_or(Version()).step) {}

bool MemberRules::change_is_due() const {
  return !slot_.has_value() || !quorum_.revocation.ok() || quorum_.change_wanted || leaving_ ||
         quorum_.audit_is_due || slot_->quorum->one_step;
}

std::vector<Upward> MemberRules::OnConnected() {
  Hello hello = identity_;
  hello.standing = MakeHeartbeat();
  hello.sequence = sequence_;
  if (sequence_ > 0) hello.predecessor.reset();
  if (hello.standing.quorum.has_value()) {
    for (const Member& member : slot_->quorum->members) hello.members.push_back(member.name);
  }
  std::vector<Upward> messages = {std::move(hello)};
  if (layout_.has_value()) messages.emplace_back(*layout_);
  if (leaving_) messages.emplace_back(Leaving{});
  // Under a new number, for an offer to the old one may have been made and lost.
  if (asking_.has_value()) messages.emplace_back(Ask(Intent(*asking_)));
  return messages;
}

void MemberRules::OnDisconnected() {
  // Without a lighthouse there would be no next quorum, so keep this one (G6).
  quorum_.change_wanted = false;
  quorum_.joiner_coming = false;
  quorum_.lighthouse_lost = true;
  waiting_ = {};
  awaits_handover_ = false;
}

Heartbeat MemberRules::MakeHeartbeat() const {
  Heartbeat heartbeat = {.version = version_, .progress = progress_, .shrink_only = shrink_only_};
  // A quorum of the replica's own making has the counter 0.
  if (slot_.has_value() && quorum_.revocation.ok() && slot_->quorum->id.counter > 0) {
    heartbeat.quorum = slot_->quorum->id;
    heartbeat.leader_away = slot_->quorum->leader_away;
  }
  return heartbeat;
}

std::vector<Upward> MemberRules::OnMessage(const Downward& message) {
  std::vector<Upward> replies;
  std::visit(
      Overloaded{
          [&](const Welcome& welcome) {
            const absl::Status fit = CheckWireVersion("the lighthouse", welcome.protocol_version);
            if (!fit.ok()) Refuse(fit);
          },
          [&](const Offer& offer) { replies = OnOffer(offer); },
          [&](const Waiting& waiting) { waiting_ = waiting; },
          [&](const ChangeWanted& wish) {
            if (!IsIn(wish.quorum)) return;
            (wish.only_before_finish ? quorum_.joiner_coming : quorum_.change_wanted) = true;
          },
          [&](const Revoked& revoked) {
            if (!IsIn(revoked.quorum)) return;
            quorum_.revocation.Update(Error(kAborted, "the replicas regroup: ", revoked.reason));
            quorum_.left_out |= revoked.late;
          },
          [&](const Finished& finished) {
            final_version_ = finished.version;
            Dismiss(Error(kJobFinished, "job '", identity_.job, "' has finished, at step ",
                          finished.version.step.value(),
                          " (to start it anew, set STAYLINE_RUN_ID to something new)"));
          },
          [&](const Refused& refused) {
            Refuse(Annotate(refused.reason, "refused by the lighthouse"));
          },
          [](const Progress&) {},
          [&](const Drain&) { replies.emplace_back(RequestLeave()); },
          [&](const Kill&) { Dismiss(Error(kAborted, "killed by an operator")); },
          [](const ShardsMet&) {},
          [](const Overdue&) {},
          [](const PresenceReply&) {},
          [&](const Save&) { chosen_ = std::exchange(awaits_handover_, false); },
          [&](const Released& released) {
            if (!std::exchange(awaits_handover_, false)) return;
            released_by_ = released.saver;
            needs_no_save_ = true;
          },
          [&](const Declined& declined) {
            if (!asking_.has_value() || declined.sequence != sequence_) return;
            declined_ = Error(kAborted, declined.reason);
            asking_.reset();
          },
      },
      message);
  return replies;
}

std::vector<Upward> MemberRules::OnOffer(const Offer& offer) {
  if (!asking_.has_value() || offer.sequence != sequence_) return {};
  if (!Fits(*offer.quorum)) {
    exit_ = {.reason = "the others are not at the step that it expected"};
    return {Ask(Intent(*asking_))};
  }
  asking_.reset();
  Enter(offer.quorum);
  return {};
}

// A sound lighthouse never fails these checks, but G1, G4 and G7 do not rest on that.
bool MemberRules::Fits(const Quorum& quorum) const {
  const auto self = std::ranges::find(quorum.members, identity_.replica, &Member::name);
  if (self == quorum.members.end() || self->holds != (version_ == quorum.version) ||
      quorum.leader < 0 || quorum.leader >= std::ssize(quorum.members) ||
      !quorum.members[quorum.leader].holds ||
      std::ranges::any_of(
          quorum.members,
          [&](const Member& m) { return std::ssize(m.shards) != identity_.shard_count; }) ||
      (version_.has_value() && version_->step > quorum.version.step)) {
    return false;
  }
  const std::optional<QuorumId>& assigned_by = quorum.intent.assigned_by;
  return !assigned_by.has_value() ||
         (assignment_.has_value() && assignment_->quorum->id == assigned_by &&
          assignment_->Covers(quorum));
}

void MemberRules::EnterAlone(const Intent& intent, uint64_t nonce) {
  const Member self = {identity_.replica, shards_, true, true};
  Enter(std::make_shared<Quorum>(Quorum{.id = {.nonce = nonce},
                                        .version = *version_,
                                        .intent = intent,
                                        .members = {self},
                                        .one_step = true}));
}

void MemberRules::Enter(std::shared_ptr<const Quorum> quorum) {
  if (!quorum->intent.assigned_by.has_value()) assignment_ = {quorum};
  const Rank rank = *RankIn(*quorum, identity_.replica);
  // One who leads a single step only stands in.
  if (!quorum->one_step) leads_ = quorum->leader == rank;
  checkpoints_.FillFrom(quorum->checkpoints);
  // A bad sample that has been found explains the failures so far.
  if (std::exchange(bad_samples_known_, quorum->bad_samples.size()) < quorum->bad_samples.size()) {
    non_finite_tries_ = 0;
    vetoes_in_a_row_.clear();
  }
  slot_ = {std::move(quorum), rank};
  quorum_ = {};
  needs_no_save_ = false;
}

Layout MemberRules::Describe(Layout layout, std::vector<Handles> shards) {
  shards_ = std::move(shards);
  return layout_.emplace(std::move(layout));
}

Ready MemberRules::Ask(const Intent& intent) {
  asking_ = intent;
  // A replica that has yet to begin the step can still take it with those that have.
  if (on_loss_ != LossPolicy::kRetry && intent.kind == StepKind::kTrain && !intent.underway &&
      assignment_.has_value()) {
    asking_->assigned_by = assignment_->quorum->id;
  }
  waiting_ = {};
  declined_ = absl::OkStatus();
  return {.sequence = ++sequence_,
          .version = version_,
          .intent = *asking_,
          .shards = shards_,
          .exit = exit_,
          .shrink_only = shrink_only_,
          .slack = slack_,
          .awaits_first = version_.has_value() && version_ == unwanted_version_,
          .leads = leads_,
          .assigns_samples = assigns_samples_,
          .checkpoints = checkpoints_,
          .makes_up = on_loss_ == LossPolicy::kMakeUp,
          .may_resume = may_resume_};
}

Withdraw MemberRules::StopAsking() {
  return {std::exchange(asking_, std::nullopt).has_value() ? "it had stopped waiting"
                                                           : exit_.reason};
}

bool MemberRules::MustStage() const {
  // If the only source died midway, the job's best state would be the one being overwritten.
  return version_.has_value() && version_->step > 0 && slot_->quorum->has_sole_holder();
}

void MemberRules::Healed() {
  version_ = slot_->quorum->version;
  audit_.OnHealed(*version_);
  just_healed_ = true;
  non_finite_tries_ = 0;
}

void MemberRules::LoadedCheckpoint(Step step, uint64_t nonce) {
  version_ = {step, {.nonce = nonce}};
  audit_.OnLoaded(step);
  non_finite_tries_ = 0;
}

absl::Status MemberRules::CheckSlot(const Intent& intent) const {
  RETURN_IF_ERROR(quorum_.revocation);
  if (!quorum_.in_lockstep && !intent.GoesWith(slot_->quorum->intent)) {
    return Error(kAborted, "the others take another kind of step");
  }
  if (slot_->quorum->leader_away && intent.kind != StepKind::kTrain) {
    return Error(kAborted, "the next step needs a leader");
  }
  return keeping() ? CheckCanKeep(assignment_->quorum->id) : absl::OkStatus();
}

absl::Status MemberRules::CheckCanKeep(QuorumId assigned_by) const {
  if (slot_->quorum->intent.assigned_by != assigned_by) {
    return Error(kAborted, "the others do not go on with this step");
  }
  if (assignment_->LeavesEnoughIn(*slot_->quorum)) return absl::OkStatus();
  return Error(kAborted, "fewer than min_replicas of the step's contributors are left");
}

StepInfo MemberRules::Plan(const Intent& intent) const {
  StepInfo step = {.number = version_->step,
                   .read_only = intent.read_only(),
                   .shard = identity_.shard,
                   .shard_count = identity_.shard_count,
                   .keepable = on_loss_ != LossPolicy::kRetry && intent.kind == StepKind::kTrain &&
                               !in_trial(intent.kind)};
  const WorkAssignment assignment =
      keeping() && intent.kind == StepKind::kTrain
          ? *assignment_
          : WorkAssignment{slot_->quorum, quorum_.in_lockstep, quorum_.speeds};
  assignment.Describe(*assignment.quorum, identity_.replica, step);
  return step;
}

StepInfo MemberRules::DescribeKept(StepInfo step) const {
  assignment_->Describe(*slot_->quorum, identity_.replica, step);
  step.membership_changed = true;
  return step;
}

void MemberRules::CountVeto(const Intent& intent, const absl::Status& error) {
  if (intent.kind == StepKind::kTrain) NoteAttempt(Attempt::Outcome::kAtFault, error);
  if (in_trial(intent.kind) && slot_->self().contributes) return;
  if (++vetoes_in_a_row_[intent.kind] < max_vetoes_) return;
  Stop(Error(kAborted, identity_.replica.text, " has stopped, as it kept ", max_vetoes_,
             " steps in a row from committing; the last: ", error.message()));
}

void MemberRules::NoteAttempt(Attempt::Outcome outcome, const absl::Status& reason) {
  quorum_.attempt = {.quorum = slot_->quorum->id,
                     .step = version_.value_or(slot_->quorum->version).step,
                     .outcome = outcome,
                     .may_pass = MayPass(reason),
                     .reason = std::string(absl::StripPrefix(reason.message(), "vetoed: ")),
                     .share_size = quorum_.share_size};
}

void MemberRules::AcceptStop() { NoteAttempt(Attempt::Outcome::kStopped, {}); }

AuditWindow MemberRules::audit_window(const Intent& intent) const {
  // In a read-only step the program may have swapped other weights in.
  return intent.kind == StepKind::kTrain ? quorum_.window : AuditWindow();
}

bool MemberRules::WantsAudit(const Intent& intent) const {
  if (intent.read_only()) return false;
  if (intent.kind == StepKind::kTrain) return audit_.requested() || audit_.is_new();
  // Two members may each have passed among others, and yet differ.
  return audit_.requested() || !audited() || !quorum_.has_audited;
}

Ballot MemberRules::Vote(const Intent& intent, const Evidence& evidence) const {
  const bool own_wish = intent.kind == StepKind::kFinish ? quorum_.joiner_coming : leaving_;
  const Quorum& quorum = *slot_->quorum;
  const bool last_step = quorum.one_step || (quorum.ends_at_save_step && !quorum_.lighthouse_lost &&
                                             intent.kind == StepKind::kTrain &&
                                             quorum.save_step == version_->step + 1);
  const bool kept = keeping() && intent.kind == StepKind::kTrain;
  const AuditScope least = WantsAudit(intent) ? AuditScope::kWantsWhole : AuditScope::kWindow;
  return {.version = *version_,
          .label = kept ? assignment_->Digest() : Hash(BytesOf(intent.label)),
          .samples = evidence.samples,
          .kind = intent.kind,
          .choice = evidence.choice,
          .wants_change = own_wish || quorum_.change_wanted || last_step,
          .leaves = leaving_,
          .gradient = evidence.gradient,
          .scope = std::max(evidence.scope, least),
          .trust = audit_.trust(),
          .damaged_before = audit_.damaged_before(),
          .non_finite_tries = non_finite_tries_,
          .just_healed = just_healed_,
          .saves_next = evidence.saves_next,
          .affordable_kib = evidence.affordable_kib,
          .audited_to = audited_to_ + audit_window(intent).size,
          .digest = evidence.digest,
          .compute_us = evidence.compute_us,
          .speed = evidence.speed,
          .snapshot = evidence.snapshot};
}

Verdict MemberRules::OnBallots(std::span<const Ballot> ballots) {
  Verdict verdict = Count(slot_->quorum->members, ballots);
  just_healed_ = false;
  if (verdict.finding == Verdict::Finding::kNeedsAudit) {
    audit_.Request();  // It stands if the quorum breaks before the next ballots have come.
    return verdict;
  }
  if (in_trial(ballots[0].kind)) OnTrial(verdict);
  OnFindings(ballots, verdict);
  if (verdict.outcome.committed) OnCommit(ballots, verdict);
  quorum_.settled = verdict.quorum_ends || ballots[0].kind == StepKind::kFinish;
  return verdict;
}

// A trial commits nothing, and a gradient that is not finite is only its result.
void MemberRules::OnTrial(Verdict& verdict) {
  const bool passed = verdict.outcome.committed;
  if (!passed && verdict.finding != Verdict::Finding::kNotFinite) return;
  if (slot_->self().contributes) {
    NoteAttempt(passed ? Attempt::Outcome::kPassed : Attempt::Outcome::kAtFault,
                passed ? absl::OkStatus() : Error(kNotFinite, kOwnNotFinite));
  }
  verdict = {.outcome = {.reason = Error(kAborted, "it was a trial of some samples")},
             .counted = true,
             .somebody_trains = true,
             .audited = verdict.audited};
}

void MemberRules::OnFindings(std::span<const Ballot> ballots, const Verdict& verdict) {
  const auto has = [](const std::vector<Rank>& ranks, Rank rank) {
    return std::ranges::binary_search(ranks, rank);
  };
  non_finite_tries_ = std::max(non_finite_tries_, verdict.non_finite_tries);
  if (verdict.finding == Verdict::Finding::kNotFinite) {
    const bool own = ballots[slot_->rank].gradient == GradientState::kOwnNotFinite;
    NoteAttempt(own ? Attempt::Outcome::kAtFault : Attempt::Outcome::kSpoilt,
                Error(kNotFinite, kOwnNotFinite));
  }
  if (has(verdict.damaged, slot_->rank)) {
    audit_.OnDamaged(has(AtFault(ballots, verdict.damaged), slot_->rank));
    version_.reset();
  } else if (verdict.audited) {
    audit_.OnPassed(version_->step);
    quorum_.has_audited = true;
  }
  needs_no_save_ = verdict.finding == Verdict::Finding::kNoMajority;
}

void MemberRules::OnCommit(std::span<const Ballot> ballots, Verdict& verdict) {
  if (keeping()) {
    for (Contribution& part : verdict.outcome.contributors) {
      part.rank = *RankIn(*assignment_->quorum, slot_->quorum->members[part.rank].name);
    }
  }
  const StepKind kind = ballots[0].kind;
  if (kind == StepKind::kTrain) {
    quorum_.speeds = SpeedsIn(ballots);
    snapshots_ = PlanSnapshots(ballots, *slot_);
  }
  assignment_ = {slot_->quorum, true, quorum_.speeds};
  quorum_.in_lockstep = true;
  vetoes_in_a_row_.erase(kind);
  if (kind == StepKind::kTrain) {
    version_ = {Step(version_->step + 1), slot_->quorum->id};
    non_finite_tries_ = 0;
    quorum_.window = NextWindow(ballots);
    audited_to_ = quorum_.window.offset;
  }

  const int64_t staying = std::ranges::count(ballots, 0, &Ballot::leaves);
  const bool too_few_stay = staying < std::ssize(ballots) &&
                            staying < std::max(slot_->quorum->min_replicas, identity_.min_replicas);
  if (kind == StepKind::kAudit) quorum_.ends_put_off = 0;
  quorum_.audit_is_due |= too_few_stay || std::ranges::any_of(ballots, &Ballot::saves_next);
  quorum_.audit_is_due &= kind == StepKind::kTrain || kind == StepKind::kReadOnly;
  // A job resumes with a training step. So the save, and with it the quorum, has to wait for any
  // validation that comes before that, and for what the program makes of its result.
  if (verdict.quorum_ends && quorum_.audit_is_due && !slot_->quorum->one_step &&
      ++quorum_.ends_put_off < kMostEndsPutOff) {
    verdict.quorum_ends = false;
  }
  needs_no_save_ = verdict.quorum_ends && ballots[slot_->rank].leaves != 0 && !too_few_stay;
}

void MemberRules::ExitQuorum(const std::string& reason, std::optional<FailureReport> failure) {
  if (!slot_.has_value()) return;
  exit_ = {.reason = reason, .failure = std::move(failure), .attempt = quorum_.attempt};
  if (quorum_.settled) exit_.settled = slot_->quorum->id;
  slot_.reset();
}

Leaving MemberRules::RequestLeave() {
  leaving_ = true;
  return {};
}

bool MemberRules::must_save() const {
  // A version that no quorum has committed is a first state, or has just come from a checkpoint.
  return (identity_.auto_saves || !checkpoints_.folder.empty()) && (dismissal_.ok() || refused_) &&
         !needs_no_save_ && version_.has_value() && version_->committed_by.counter > 0;
}

Handover MemberRules::HandOver(bool finishing) {
  awaits_handover_ = true;
  chosen_ = false;
  released_by_.reset();
  using enum Handover::Reason;
  const Handover::Reason unfinished = leaving_ ? kLeaving : kNoQuorum;
  return {.version = *version_, .exit = exit_, .reason = finishing ? kFinishing : unfinished};
}

Saved MemberRules::OnSave(bool done) {
  awaits_handover_ = false;
  needs_no_save_ |= done;
  return {done};
}

void MemberRules::Stop(const absl::Status& error) {
  leaving_ = true;
  Resign(error);
}

Leave MemberRules::Depart(bool finished) {
  if (!resignation_.ok()) Dismiss(resignation_);
  Dismiss(finished ? Error(kJobFinished, "this replica has finished job '", identity_.job, "'")
                   : Error(kLeft, "this replica has left job '", identity_.job, "'"));
  if (finished) final_version_ = version_;
  if (slot_.has_value()) exit_ = {.reason = std::string(dismissal_.message())};
  return {.exit = exit_,
          .finished = finished ? version_ : std::nullopt,
          .reason = std::string(resignation_.message())};
}

void MemberRules::Refuse(const absl::Status& reason) {
  refused_ |= dismissal_.ok();
  Dismiss(reason);
}

void MemberRules::Dismiss(const absl::Status& reason) {
  dismissal_.Update(reason);
  quorum_.revocation.Update(reason);
  asking_.reset();
  awaits_handover_ = false;
}

}  // namespace stayline::protocol
