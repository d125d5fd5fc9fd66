#include "protocol/member_rules.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/overloaded.h"
#include "base/status.h"

namespace stayline::protocol {

MemberRules::MemberRules(Hello identity, Handles handles)
    : identity_(std::move(identity)),
      handles_(std::move(handles)),
      version_(identity_.standing.version) {}

bool MemberRules::change_is_due() const {
  return !seat_.has_value() || !term_.revocation.ok() || term_.change_wanted || leaving_ ||
         seat_->quorum->one_step;
}

std::vector<Upward> MemberRules::OnConnected() {
  Hello hello = identity_;
  hello.standing = MakeHeartbeat();
  hello.sequence = sequence_;
  if (hello.standing.quorum.has_value()) {
    for (const Member& member : seat_->quorum->members) hello.members.push_back(member.name);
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
  term_.change_wanted = false;
  term_.joiner_coming = false;
}

Heartbeat MemberRules::MakeHeartbeat() const {
  Heartbeat heartbeat = {.version = version_};
  if (seat_.has_value() && term_.revocation.ok()) heartbeat.quorum = seat_->quorum->id;
  return heartbeat;
}

std::vector<Upward> MemberRules::OnMessage(const Downward& message) {
  std::vector<Upward> replies;
  std::visit(Overloaded{
                 [](const Welcome&) {},
                 [&](const Offer& offer) { replies = OnOffer(offer); },
                 [&](const Waiting& waiting) { wait_reason_ = waiting.reason; },
                 [&](const ChangeWanted& wish) {
                   if (!SitsIn(wish.quorum)) return;
                   (wish.only_before_finish ? term_.joiner_coming : term_.change_wanted) = true;
                 },
                 [&](const Revoked& revoked) {
                   if (!SitsIn(revoked.quorum)) return;
                   term_.revocation.Update(Error(kAborted, "quorum revoked: ", revoked.reason));
                 },
                 [&](const Finished& finished) {
                   final_version_ = finished.version;
                   Dismiss(Error(kJobFinished, "job '", identity_.job, "' has finished, at step ",
                                 finished.version.step.value(),
                                 " (to start it anew, set STAYLINE_RUN_ID to something new)"));
                 },
                 [&](const Refused& refused) {
                   Dismiss(Annotate(refused.reason, "refused by the lighthouse"));
                 },
             },
             message);
  return replies;
}

std::vector<Upward> MemberRules::OnOffer(const Offer& offer) {
  if (!asking_.has_value() || offer.sequence != sequence_) return {};
  const Quorum& quorum = *offer.quorum;
  const auto self = std::ranges::find(quorum.members, identity_.replica, &Member::name);
  // A sound lighthouse never fails these checks, but G1 and G4 do not rest on that.
  if (self == quorum.members.end() || self->holds != (version_ == quorum.version) ||
      std::ranges::none_of(quorum.members, &Member::holds) ||
      std::ranges::any_of(quorum.members, [](const Member& m) { return m.shards.empty(); }) ||
      (version_.has_value() && version_->step > quorum.version.step)) {
    exit_ = {.reason = "it was offered a quorum that does not fit its version"};
    return {Ask(Intent(*asking_))};
  }
  asking_.reset();
  seat_ = {.quorum = offer.quorum, .rank = Rank(static_cast<int>(self - quorum.members.begin()))};
  term_ = {};
  return {};
}

Layout MemberRules::Describe(Layout layout) { return layout_.emplace(std::move(layout)); }

Ready MemberRules::Ask(const Intent& intent) {
  asking_ = intent;
  wait_reason_.clear();
  return {.sequence = ++sequence_,
          .version = version_,
          .intent = intent,
          .handles = handles_,
          .exit = exit_};
}

Withdraw MemberRules::StopAsking() {
  return {std::exchange(asking_, std::nullopt).has_value() ? "it had stopped waiting"
                                                           : exit_.reason};
}

bool MemberRules::MustStage() const {
  // If the only source died midway, the job's best state would be the one being overwritten.
  return version_.has_value() && version_->step > 0 &&
         std::ranges::count_if(seat_->quorum->members, &Member::holds) == 1;
}

void MemberRules::Healed() { version_ = seat_->quorum->version; }

absl::Status MemberRules::CheckSeat(const Intent& intent) const {
  RETURN_IF_ERROR(term_.revocation);
  if (!term_.in_lockstep && !intent.GoesWith(seat_->quorum->intent)) {
    return Error(kAborted, "the quorum was formed for another kind of step");
  }
  return absl::OkStatus();
}

StepInfo MemberRules::Plan(const Intent& intent) const {
  const std::vector<Member>& members = seat_->quorum->members;
  StepInfo step = {.number = version_->step,
                   .quorum = seat_->quorum->id,
                   .rank = seat_->rank,
                   .contributes = term_.in_lockstep || seat_->self().contributes,
                   .is_leader = &*std::ranges::find_if(members, &Member::holds) == &seat_->self(),
                   .read_only = intent.read_only()};
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    step.members.push_back(members[rank].name);
    if (term_.in_lockstep || members[rank].contributes) step.contributors.emplace_back(rank);
  }
  return step;
}

Ballot MemberRules::Vote(const Intent& intent, Choice choice, int64_t samples) const {
  const bool own_wish = intent.kind == StepKind::kFinish ? term_.joiner_coming : leaving_;
  return {.version = *version_,
          .label = Hash(BytesOf(intent.label)),
          .samples = samples,
          .kind = intent.kind,
          .choice = choice,
          .wants_change = own_wish || term_.change_wanted || seat_->quorum->one_step};
}

Verdict MemberRules::OnBallots(std::span<const Ballot> ballots) {
  Verdict verdict = Count(seat_->quorum->members, ballots);
  term_.settled = verdict.quorum_ends || ballots[0].kind == StepKind::kFinish;
  if (verdict.outcome.committed) {
    term_.in_lockstep = true;
    if (verdict.somebody_trains) version_ = {Step(version_->step + 1), seat_->quorum->id};
  }
  return verdict;
}

void MemberRules::Vacate(const std::string& reason) {
  if (!seat_.has_value()) return;
  exit_ = {.reason = reason};
  if (term_.settled) exit_.settled = seat_->quorum->id;
  seat_.reset();
}

Leaving MemberRules::RequestLeave() {
  leaving_ = true;
  return {};
}

Leave MemberRules::Depart(bool finished) {
  Dismiss(finished ? Error(kJobFinished, "this replica has finished job '", identity_.job, "'")
                   : Error(kLeft, "this replica has left job '", identity_.job, "'"));
  if (finished) final_version_ = version_;
  return {.exit = exit_, .finished = finished ? version_ : std::nullopt};
}

void MemberRules::Dismiss(const absl::Status& reason) {
  dismissal_.Update(reason);
  term_.revocation.Update(reason);
  asking_.reset();
}

}  // namespace stayline::protocol
