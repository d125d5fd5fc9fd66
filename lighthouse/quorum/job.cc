// The life of a job's quorums: forming one, asking it to end, revoking it.

#include "lighthouse/quorum/job.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "base/overloaded.h"
#include "base/text.h"
#include "protocol/checks.h"

namespace stayline::lighthouse {
namespace {

constexpr size_t kMaxCauses = 4;
constexpr size_t kMostForAdvancingAtOnce = 64;

std::string Describe(const protocol::Quorum& quorum) {
  std::vector<std::string> names;
  for (const protocol::Member& member : quorum.members) {
    names.push_back(absl::StrCat(member.name.text, member.holds ? "" : " (healing)"));
  }
  return absl::StrCat("quorum ", ToString(quorum.id), " formed at step ",
                      quorum.version.step.value(),
                      quorum.intent.read_only() ? " for a read-only step" : "",
                      quorum.intent.assigned_by.has_value() ? " to keep that step" : "", " with ",
                      JoinNames(names));
}

}  // namespace

Job::Job(std::string name, absl::Time reconnect_until)
    : name_(std::move(name)), reconnect_until_(reconnect_until) {}

void Job::OnMessage(const Context& context, SessionId session, const protocol::Upward& message) {
  const auto found = replicas_.find(session);
  if (found == replicas_.end()) {
    OnHello(context, session, std::get<protocol::Hello>(message));
    AdvanceSoon(context);
    return;
  }
  Replica& replica = found->second;
  replica.heard_at = context.now;
  replica.expires_at = context.now + context.settings.heartbeat_timeout;
  std::visit(Overloaded{
                 [](const protocol::Hello&) {},
                 [&](const protocol::Layout& layout) { replica.layout = layout; },
                 [&](const protocol::Heartbeat& beat) { OnHeartbeat(context, replica, beat); },
                 [&](const protocol::Ready& ready) { OnReady(context, replica, ready); },
                 [&](const protocol::Withdraw& withdraw) {
                   // If it was no longer ready, it has been offered a slot.
                   if (!std::exchange(replica.ready, std::nullopt).has_value()) {
                     OnExit(context, replica, {.reason = withdraw.reason});
                   }
                 },
                 [&](const protocol::Leaving&) { replica.leaving = true; },
                 [&](const protocol::Leave& leave) { OnLeave(context, replica, leave); },
                 [&](const protocol::Handover& offer) { OnHandover(context, replica, offer); },
                 [&](const protocol::Saved& saved) { handovers_.OnSaved(replica, saved.done); },
             },
             message);
  // Heartbeats are many and rarely change anything; the next tick will see to them.
  if (!std::holds_alternative<protocol::Heartbeat>(message)) AdvanceSoon(context);
}

void Job::OnTick(const Context& context) {
  DropSilent(context);
  RefuseDuplicates(context);
  if (quorum_.has_value() && !quorum_->absent.empty() && context.now >= quorum_->absent_until) {
    Revoke(context, absl::StrCat(quorum_->absent.begin()->text, " did not reconnect"));
    quorum_->absent.clear();
  }
  Advance(context);
  ExplainWait(context);
  UpdateHistory(context);
}

void Job::OnStanding(const Context& context, Replica& replica,
                     const protocol::Heartbeat& standing) {
  replica.version = standing.version;
  replica.healing = replica.healing && replica.version != quorum_->version &&
                    replica.step() <= quorum_->version.step;
  if (!replica.has_name) return;
  if (standing.version.has_value()) {
    highest_counter_ = std::max(highest_counter_, standing.version->committed_by.counter);
    known_step_ = std::max(known_step_, standing.version->step);
    if (replica.member) search_.OnProgress(standing.version->step);
  }
  if (!standing.quorum.has_value()) return;
  highest_counter_ = std::max(highest_counter_, standing.quorum->counter);
  const bool latest = replica.member && quorum_->id == *standing.quorum;
  if (latest && !quorum_->revocation.has_value()) return;
  context.effects.deliveries.push_back(
      {replica.session,
       protocol::Revoked{*standing.quorum, latest ? *quorum_->revocation : "it is out of date"}});
}

void Job::OnHeartbeat(const Context& context, Replica& replica, const protocol::Heartbeat& beat) {
  CountSteps(replica, beat.version);
  OnStanding(context, replica, beat);
  replica.shrink_only = beat.shrink_only;
  if (std::exchange(replica.progress, beat.progress) == beat.progress) return;
  if (replica.handover.has_value()) replica.handover->progress_at = context.now;
  if (!replica.member ||
      context.now < quorum_->progress_told_at + context.settings.heartbeat_interval() / 2) {
    return;
  }
  quorum_->progress_told_at = context.now;
  for (auto& [session, other] : replicas_) {
    if (!other.member) continue;
    context.effects.deliveries.push_back({session, protocol::Progress{}});
    // Those that keep their step go on serving, so the join timeout is not to cut the heal short.
    if (other.underway()) other.ready_at = context.now;
  }
}

void Job::OnReady(const Context& context, Replica& replica, const protocol::Ready& ready) {
  if (const absl::Status sound = protocol::CheckReady(ready, replica.hello); !sound.ok()) {
    Refuse(context, replica, sound);
    return;
  }
  if (ready.sequence <= replica.sequence) return;
  replica.sequence = ready.sequence;
  replica.ready = ready;
  replica.handover.reset();
  replica.ready_at = std::min(replica.ready_at, context.now);
  replica.shrink_only = ready.shrink_only;
  replica.told = {};
  CountSteps(replica, ready.version);
  OnStanding(context, replica, {.version = ready.version});
  OnExit(context, replica, ready.exit);
  if (replica.has_name && !replica.member) Note(context, replica.name() + " asked to join");
}

void Job::OnExit(const Context& context, const Replica& replica, const protocol::Exit& exit) {
  if (!replica.member) return;
  if (exit.attempt.has_value()) search_.OnAttempt(replica.hello.replica, *exit.attempt);
  const bool failed = exit.failure.has_value() && exit.failure->quorum == quorum_->id;
  if (failed) RemoveDead(context, replica, exit.failure->dead);
  if (exit.settled != quorum_->id) {
    Revoke(context, absl::StrCat(replica.name(), " gave up the quorum (", exit.reason, ")"));
  } else if (!quorum_->ending && !exit.reason.empty() && !quorum_->for_trial) {
    Note(context, absl::StrCat("a step did not commit (", exit.reason, ")"));
  }
  quorum_->ending = true;
  if (failed) OnFailure(context, replica, *exit.failure);
}

// Their streams stay open until the kernel has freed their memory, which can take seconds.
void Job::RemoveDead(const Context& context, const Replica& witness,
                     const std::vector<ReplicaName>& dead) {
  for (const ReplicaName& name : dead) {
    Replica* replica = OwnerOf(name);
    if (replica == nullptr || replica == &witness || !replica->member) continue;
    Remove(context, *replica, "has died, as " + witness.name() + " saw", context.now);
  }
}

void Job::OnFailure(const Context& context, const Replica& reporter,
                    protocol::FailureReport failure) {
  // A death explains it all.
  const auto gone = [this](const ReplicaName& name) {
    const Replica* replica = OwnerOf(name);
    return replica == nullptr || !replica->member;
  };
  std::erase_if(failure.unreachable, gone);
  std::erase_if(failure.late, gone);
  for (const ReplicaName& name : failure.late) {
    absl::Time& until = OwnerOf(name)->awaited_until;
    until = std::min(until, context.now + context.settings.heartbeat_timeout);
  }
  if (std::ranges::any_of(quorum_->names, gone)) return;
  faults_.OnFailure({.reporter = reporter.hello.replica,
                     .step = reporter.step(),
                     .failure = failure,
                     .members = quorum_->names},
                    context.now, context.settings);
}

// Fits a replica that has just got its name into the latest quorum. It may tell of one that an
// earlier lighthouse formed, which this one then takes over.
void Job::Resume(const Context& context, Replica& replica) {
  const protocol::Hello& hello = replica.hello;
  const std::optional<QuorumId>& claimed = hello.standing.quorum;
  if (claimed.has_value() && (!quorum_.has_value() || *claimed > quorum_->id)) {
    Revoke(context, absl::StrCat(replica.name(), " is in a newer quorum"));
    for (auto& [session, other] : replicas_) other.member = false;
    const std::set<ReplicaName> names(hello.members.begin(), hello.members.end());
    quorum_ = {.id = *claimed,
               .names = names,
               .absent = names,
               .absent_until = context.now + context.settings.heartbeat_timeout};
    Log(context, absl::StrCat("took over quorum ", ToString(*claimed), " from ", replica.name()));
    // A member that reconnected earlier, and did not claim this quorum, is no longer in it.
    for (const auto& [name, session] : owners_) {
      if (name != hello.replica && quorum_->absent.erase(name) > 0) {
        Revoke(context, absl::StrCat(name.text, " is no longer in it"));
      }
    }
  }
  if (quorum_.has_value()) {
    const bool expected = quorum_->absent.erase(hello.replica) > 0;
    replica.member |= claimed == quorum_->id && quorum_->names.contains(hello.replica);
    if (expected && !replica.member) {
      Revoke(context, absl::StrCat(replica.name(), " is no longer in it"));
    }
  }
  OnStanding(context, replica, {.version = replica.version, .quorum = claimed});
}

void Job::Revoke(const Context& context, const std::string& reason) {
  if (!quorum_.has_value() || quorum_->revocation.has_value()) return;
  quorum_->revocation = Printable(reason, kMaxReasonBytes);
  quorum_->ending = true;
  if (std::ranges::find(causes_, reason) == causes_.end()) Note(context, reason);
  for (const auto& [session, replica] : replicas_) {
    if (!replica.member || replica.ready.has_value()) continue;
    context.effects.deliveries.push_back(
        {session, protocol::Revoked{quorum_->id, *quorum_->revocation}});
  }
}

// Advancing looks at all replicas, and all tend to speak at once. So a large job waits for the
// tick.
void Job::AdvanceSoon(const Context& context) {
  if (replicas_.size() <= kMostForAdvancingAtOnce) Advance(context);
}

void Job::Advance(const Context& context) {
  const Settings& settings = context.settings;
  if (settings.all_replicas > 0 && std::ssize(owners_) >= settings.all_replicas) {
    reconnect_until_ = absl::InfinitePast();
  }
  Situation situation = {.departed = departed_,
                         .just_started = context.now < reconnect_until_,
                         .may_keep = [this](Step step) { return search_.MayKeep(step); },
                         .now = context.now};
  if (!situation.just_started) {
    RefuseMisfits(context);
    RefuseStateless(context);
  }
  for (const auto& [name, session] : owners_) situation.replicas.push_back(&replicas_.at(session));
  if (quorum_.has_value()) {
    for (const ReplicaName& name : quorum_->absent) situation.absent.push_back(name.text);
  }
  const Replica* reference = Reference();
  situation.policy = {
      .min_replicas =
          std::max(settings.min_replicas, reference != nullptr ? reference->hello.min_replicas : 1),
      .max_replicas = reference != nullptr ? reference->hello.max_replicas : 0,
      .faults = faults_.Faults(context.now)};

  Decision decision = Deliberate(context, situation);
  waiting_ = std::move(decision.waiting);
  if (decision.quorum.has_value()) Install(context, std::move(decision));
  AnswerHandovers(context, situation.policy.min_replicas);

  // Who would be in the next quorum, if the members all asked for one now?
  std::erase_if(situation.replicas, [](auto* r) { return !r->member && !r->ready.has_value(); });
  Selection next = Choose(situation.replicas, situation.policy);
  if (!situation.just_started) AskForChange(context, next);
  standby_.clear();
  for (auto& [replica, reason] : next.standby) {
    if (!replica->member) standby_[replica->session] = std::move(reason);
  }
  if (std::ranges::all_of(situation.replicas,
                          [this](auto* r) { return !r->ready || standby_.contains(r->session); })) {
    waiting_.clear();  // Nobody is held up.
  }
}

Decision Job::Deliberate(const Context& context, Situation& situation) {
  for (;;) {
    Decision decision = Decide(situation, context.settings);
    for (const auto& [replica, reason] : decision.declined) {
      Decline(context, replicas_.at(replica->session), reason);
    }
    if (!decision.declined.empty()) continue;
    if (!decision.quorum.has_value()) return decision;

    const bool assigns_samples = std::ranges::all_of(
        decision.chosen, [](const Replica* replica) { return replica->ready->assigns_samples; });
    const auto finding = search_.Conclude(*decision.quorum, assigns_samples);
    if (finding.has_value()) Log(context, finding->text);
    if (!finding.has_value() || !finding->bench.has_value()) {
      search_.Plan(*decision.quorum);
      return decision;
    }
    faults_.Bench(*finding->bench, finding->text, context.now, context.settings);
    situation.policy.faults = faults_.Faults(context.now);
  }
}

void Job::AnswerHandovers(const Context& context, int min_replicas) {
  std::vector<Replica*> named;
  for (const auto& [name, session] : owners_) named.push_back(&replicas_.at(session));
  handovers_.Answer({named, quorum_.has_value() && !quorum_->ending, min_replicas},
                    context.settings, context.now, context.effects);
}

void Job::Decline(const Context& context, Replica& replica, const std::string& reason) {
  Log(context, absl::StrCat(replica.name(), " cannot keep its step: ", reason));
  replica.ready.reset();
  replica.ready_at = absl::InfiniteFuture();
  context.effects.deliveries.push_back(
      {replica.session, protocol::Declined{replica.sequence, reason}});
}

void Job::Install(const Context& context, Decision decision) {
  protocol::Quorum& quorum = *decision.quorum;
  for (const auto& [session, replica] : replicas_) {
    if (!replica.member || replica.ready.has_value()) continue;
    const std::string reason =
        replica.name() +
        (context.now >= replica.awaited_until
             ? " is left out: it lives, but kept the others waiting past their timeout"
             : " was not ready within the join timeout");
    Note(context, reason);
    Revoke(context, reason);
  }

  quorum.id = {.counter = ++highest_counter_, .nonce = context.draw_nonce()};
  if (quorum.lost_step > quorum.version.step) {
    Log(context, absl::StrCat("going back from step ", quorum.lost_step.value(), ", which ",
                              departed_.step == quorum.lost_step ? departed_.name + " took with it"
                                                                 : "no member holds"));
  }
  if (causes_.empty()) causes_.emplace_back("its members asked for a new one");
  if (!quorum.trial.has_value()) {
    Log(context, absl::StrCat(Describe(quorum), ", because ", absl::StrJoin(causes_, "; ")));
  }
  causes_.clear();
  logged_waiting_.clear();
  departed_ = {};
  known_step_ = quorum.version.step;

  quorum_ = {.id = quorum.id,
             .version = quorum.version,
             .for_finishing = quorum.intent.kind == protocol::StepKind::kFinish,
             .for_trial = quorum.trial.has_value()};
  for (auto& [session, replica] : replicas_) {
    replica.member = replica.sits_out = replica.leads = replica.has_tried = false;
    replica.awaited_until = absl::InfiniteFuture();
  }
  for (const Replica* chosen : decision.chosen) replicas_.at(chosen->session).sits_out = true;
  const auto shared = std::make_shared<const protocol::Quorum>(std::move(quorum));
  for (const protocol::Member& member : shared->members) {
    Replica& replica = *OwnerOf(member.name);
    quorum_->names.insert(member.name);
    replica.member = true;
    replica.sits_out = false;
    replica.leads = &member == &shared->members[shared->leader];
    replica.healing = !member.holds;
    replica.asked = Replica::Asked::kNothing;
    replica.ready.reset();
    replica.ready_at = absl::InfiniteFuture();
    context.effects.deliveries.push_back(
        {replica.session, protocol::Offer{replica.sequence, shared}});
  }
  standby_.clear();
  search_.OnQuorum(shared);
  handovers_.OnQuorum();
  history_.OnQuorum(shared->intent.assigned_by.has_value());
  UpdateHistory(context);
}

void Job::AskForChange(const Context& context, const Selection& next) {
  using Asked = Replica::Asked;
  if (!quorum_.has_value() || quorum_->ending) return;
  Asked wanted = Asked::kNothing;
  if (!std::ranges::all_of(next.chosen, &Replica::member)) wanted = Asked::kToChange;
  for (const auto& [session, replica] : replicas_) {
    if (!replica.has_name) continue;
    if (replica.member && replica.leaving) {
      wanted = Asked::kToChange;
    } else if (replica.sequence == 0 && !quorum_->for_finishing) {
      wanted = std::max(wanted, Asked::kNotToFinish);
    }
  }
  for (auto& [session, replica] : replicas_) {
    if (!replica.member || replica.asked >= wanted) continue;
    replica.asked = wanted;
    context.effects.deliveries.push_back(
        {session, protocol::ChangeWanted{quorum_->id, wanted == Asked::kNotToFinish}});
  }
}

void Job::Log(const Context& context, const std::string& line) {
  history_.Note(Printable(line, kMaxReasonBytes), context.now);
  context.effects.log.push_back(absl::StrCat("job ", name_, ": ", line));
}

void Job::Note(const Context& context, const std::string& line) {
  Log(context, line);
  if (causes_.size() < kMaxCauses) causes_.push_back(line);
}

}  // namespace stayline::lighthouse
