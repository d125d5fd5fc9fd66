#include "lighthouse/quorum/job.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/overloaded.h"
#include "base/status.h"
#include "base/text.h"
#include "protocol/checks.h"

namespace stayline::lighthouse {
namespace {

// Advancing looks at all replicas, and all tend to speak at once. So a larger job waits for the
// tick.
constexpr int kMostForAdvancingAtOnce = 64;

// A replica's stream may outlast it, or its next stream's start.
constexpr int kMostPresences = 2 * protocol::kMaxReplicas;

protocol::Refused TooMany(const std::string& job) {
  return {Error(kExhausted, "job '", job, "' is at the limit of ", protocol::kMaxReplicas,
                " replicas")};
}

std::string Rounded(absl::Duration span) {
  return absl::FormatDuration(absl::Trunc(span, absl::Milliseconds(100)));
}

}  // namespace

Job::Job(std::string name, absl::Time reconnect_until)
    : log_(std::move(name)), quorum_(replicas_, log_), reconnect_until_(reconnect_until) {}

void Job::OnMessage(const Context& context, SessionId session, const protocol::Upward& message) {
  if (Replica* const known = replicas_.Find(session)) {
    Replica& replica = *known;
    replica.heard_at = context.now;
    replica.expires_at = context.now + context.settings.heartbeat_timeout;
    std::visit(Overloaded{
                   [](const protocol::Hello&) {},
                   [](const protocol::Presence&) {},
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
  } else {
    OnHello(context, session, std::get<protocol::Hello>(message));
  }
  // Heartbeats are many and rarely change anything; the next tick will see to them.
  if (std::holds_alternative<protocol::Heartbeat>(message)) return;
  if (replicas_.size() <= kMostForAdvancingAtOnce) Advance(context);
}

void Job::OnPresence(const Context& context, SessionId stream, const protocol::Upward& message,
                     uint64_t id) {
  if (presences_.Has(stream)) {
    const auto* beat = std::get_if<protocol::Presence>(&message);
    if (beat != nullptr) presences_.OnBeat(context, stream, *beat, id);
  } else if (presences_.size() < kMostPresences) {
    presences_.Add(context, stream, std::get<protocol::Hello>(message));
  } else {
    context.effects.SendLast(stream, TooMany(log_.job()));
  }
}

void Job::OnDisconnect(const Context& context, SessionId session) {
  if (presences_.Has(session)) {
    presences_.Remove(session);
  } else if (Replica& replica = *replicas_.Find(session); presences_.Has(replica.hello)) {
    replica.detached = true;
    replica.ready.reset();
    replica.handover.reset();
  } else {
    Remove(context, session, "lost its connection",
           context.now + context.settings.heartbeat_timeout);
  }
  if (replicas_.size() > kMostForAdvancingAtOnce) return;
  RemoveDetached(context);
  Advance(context);
}

void Job::OnTick(const Context& context) {
  presences_.OnTick(context);
  RemoveDetached(context);
  std::vector<SessionId> silent;
  for (const Replica& replica : replicas_.all()) {
    if (context.now >= replica.expires_at) silent.push_back(replica.session);
  }
  for (const SessionId session : silent) {
    Remove(context, session,
           "sent no heartbeat for " + absl::FormatDuration(context.settings.heartbeat_timeout),
           context.now);
  }
  Refuse(context, Duplicates(replicas_, log_.job(), context.settings));
  quorum_.OnTick(context,
                 [&](const ReplicaName& name) { return presences_.Misses(name, context); });
  DealWithLateness(context);
  Advance(context);
  explainer_.OnTick(context, waits_, replicas_, log_);
  UpdateHistory(replicas_, quorum_, waits_, context.now, log_.history());
}

absl::StatusOr<std::vector<ReplicaName>> Job::OnDismiss(const Context& context,
                                                        const protocol::DismissRequest& request) {
  ASSIGN_OR_RETURN(std::vector<ReplicaName> names, Dismissed(replicas_, known_step_, request));
  for (const ReplicaName& name : names) {
    const SessionId session = replicas_.OwnerOf(name)->session;
    if (request.kill) {
      context.Send(session, protocol::Kill{});
      Remove(context, session, "was killed by an operator", context.now);
    } else {
      context.Send(session, protocol::Drain{});
      log_.AddCause(context, name.text + " is being drained");
    }
  }
  Advance(context);
  return names;
}

void Job::ExtendDeadlines(const Context& context) {
  const absl::Time until = context.now + context.settings.heartbeat_timeout;
  for (Replica& replica : replicas_.all()) replica.expires_at = until;
  presences_.ExtendDeadlines(until);
  quorum_.ExtendDeadline(until);
}

protocol::JobStatus Job::Status(absl::Time now) const {
  return StatusOf({log_, replicas_, quorum_, waits_, known_step_, runs_.empty() && has_finished_,
                   presences_.AnyUsesAnother()},
                  now);
}

void Job::OnHello(const Context& context, SessionId session, const protocol::Hello& hello) {
  forget_at_ = context.now + context.settings.memory;
  if (const std::optional<Version> last = context.finished_runs.Find(Run::Of(hello), context.now)) {
    has_finished_ = true;
    if (runs_.empty()) known_step_ = last->step;
    log_.Add(context, hello.replica.text + " came after its run had finished");
    return context.effects.SendLast(session, protocol::Finished{*last});
  }
  const Replica* const owner = replicas_.OwnerOf(hello.replica);
  if (owner == nullptr && replicas_.size() >= protocol::kMaxReplicas) {
    return context.effects.SendLast(session, TooMany(log_.job()));
  }

  Replica& replica = replicas_.Add({.session = session,
                                    .hello = hello,
                                    .version = hello.standing.version,
                                    .connected_at = context.now,
                                    .heard_at = context.now,
                                    .expires_at = context.now + context.settings.heartbeat_timeout,
                                    .shrink_only = hello.standing.shrink_only,
                                    .sequence = hello.sequence});
  context.Send(session, protocol::Welcome{context.settings.heartbeat_interval()});

  if (owner == nullptr) {
    GiveName(context, replica);
  } else if (owner->hello.incarnation == hello.incarnation) {
    // The same process, which noticed first that its old stream was broken.
    const Replica earlier = replicas_.Remove(owner->session);
    context.effects.closures.push_back(earlier.session);
    replica.member = earlier.member;
    replica.sits_out = earlier.sits_out;
    replica.pace = earlier.pace;
    replica.late = earlier.late;
    GiveName(context, replica);
  } else if (context.now < reconnect_until_ && hello.standing.quorum.has_value() &&
             !owner->hello.standing.quorum.has_value()) {
    // A duplicate reached a restarted lighthouse before the replica that is at work did.
    Refuse(context, {{owner->session, NameTaken(log_.job(), *owner)}});
  } else {
    log_.Add(context,
             replica.name() + " is connected twice; the second waits to see if the first lives");
  }
}

void Job::GiveName(const Context& context, Replica& replica) {
  const protocol::Hello& hello = replica.hello;
  replicas_.GiveName(replica);
  const bool new_run = runs_.insert(Run::Of(hello)).second && !hello.run_id.empty();
  // Its samples may be others.
  if (new_run && replicas_.size() == 1) search_ = {};
  // A quorum that has formed since its predecessor's end has dealt with that loss.
  if (const auto& last = hello.predecessor;
      last.has_value() && (!quorum_.exists() || quorum_.names().contains(hello.replica))) {
    search_.OnLastStep(hello.replica, *last);
    if (last->held > departed_.step) departed_ = {.step = last->held, .name = replica.name()};
  }
  // The job comes back from another lighthouse, so what this one has made of its going is void.
  if (hello.standing.quorum.has_value() && presences_.Has(hello) &&
      std::ranges::none_of(replicas_.all(), &Replica::member)) {
    quorum_.Forget();
    search_ = {};
    log_.TakeCauses();
  }
  quorum_.Resume(context, replica);
  replica.hello.members = std::vector<ReplicaName>();  // Each member has sent all the names.
  OnStanding(context, replica, {.version = replica.version, .quorum = hello.standing.quorum});
  if (replica.ready.has_value()) log_.AddCause(context, replica.name() + " asked to join");
}

void Job::OnStanding(const Context& context, Replica& replica,
                     const protocol::Heartbeat& standing) {
  replica.version = standing.version;
  if (replica.has_name && standing.version.has_value()) {
    known_step_ = std::max(known_step_, standing.version->step);
    if (replica.member) search_.OnProgress(standing.version->step);
  }
  quorum_.OnStanding(context, replica, standing.quorum);
}

void Job::OnHeartbeat(const Context& context, Replica& replica, const protocol::Heartbeat& beat) {
  if (replica.member && beat.version.has_value() && beat.version->step > known_step_) {
    log_.history().OnSteps(beat.version->step - std::max<int64_t>(known_step_, 0));
  }
  OnStanding(context, replica, beat);
  replica.shrink_only = beat.shrink_only;
  if (beat.pace.has_value()) replica.pace = *beat.pace;
  if (quorum_.exists() && beat.quorum == quorum_.id()) replica.leader_away = beat.leader_away;
  if (std::exchange(replica.progress, beat.progress) == beat.progress) return;
  if (replica.handover.has_value()) replica.handover->progress_at = context.now;
  if (replica.member) quorum_.OnProgress(context);
}

void Job::OnReady(const Context& context, Replica& replica, const protocol::Ready& ready) {
  if (const absl::Status sound = protocol::CheckReady(ready, replica.hello); !sound.ok()) {
    return Refuse(context, {{replica.session, sound}});
  }
  if (ready.sequence <= replica.sequence) return;
  replica.sequence = ready.sequence;
  replica.ready = ready;
  replica.handover.reset();
  replica.ready_at = std::min(replica.ready_at, context.now);
  replica.told = {};
  // Another thread asks to keep a step, and so says nothing of the program.
  if (!ready.intent.underway) {
    replica.late.reset();
    if (!std::exchange(replica.pace.waits, true)) replica.pace.span = {};
  }
  OnHeartbeat(
      context, replica,
      {.version = ready.version, .progress = replica.progress, .shrink_only = ready.shrink_only});
  OnExit(context, replica, ready.exit);
  if (replica.has_name && !replica.member) {
    log_.AddCause(context, replica.name() + " asked to join");
  }
}

void Job::OnExit(const Context& context, const Replica& replica, const protocol::Exit& exit) {
  if (!replica.member) return;
  if (exit.attempt.has_value()) search_.OnAttempt(replica.hello.replica, *exit.attempt);
  if (!exit.failure.has_value() || exit.failure->quorum != quorum_.id()) {
    return quorum_.OnExit(context, replica, exit);
  }
  // The streams of the dead stay open until the kernel has freed their memory, which can take
  // seconds.
  for (const ReplicaName& name : exit.failure->dead) {
    const Replica* dead = replicas_.OwnerOf(name);
    if (dead == nullptr || dead == &replica || !dead->member) continue;
    Remove(context, dead->session, "has died, as " + replica.name() + " saw", context.now);
  }
  quorum_.OnExit(context, replica, exit);
  OnFailure(context, replica, *exit.failure);
}

void Job::OnFailure(const Context& context, const Replica& reporter,
                    protocol::FailureReport failure) {
  // A death explains it all.
  const auto gone = [this](const ReplicaName& name) { return !IsMember(name); };
  std::erase_if(failure.unreachable, gone);
  std::erase_if(failure.late, gone);
  for (const ReplicaName& name : failure.late) {
    absl::Time& until = replicas_.OwnerOf(name)->awaited_until;
    until = std::min(until, context.now + context.settings.heartbeat_timeout);
  }
  failures_.push_back({reporter.hello.replica, reporter.step(), std::move(failure)});
}

// All members tend to report together, and the look at the members is made once for them all.
void Job::JudgeFailures(const Context& context) {
  const std::vector<Failure> failures = std::exchange(failures_, {});
  if (failures.empty() ||
      !std::ranges::all_of(quorum_.names(), std::bind_front(&Job::IsMember, this))) {
    return;
  }
  for (const auto& [reporter, step, report] : failures) {
    faults_.OnFailure({reporter, step, report, quorum_.names()}, context.now, context.settings);
  }
}

bool Job::IsMember(const ReplicaName& name) {
  const Replica* replica = replicas_.OwnerOf(name);
  return replica != nullptr && replica->member;
}

void Job::OnHandover(const Context& context, Replica& replica, const protocol::Handover& handover) {
  OnStanding(context, replica, {.version = handover.version});
  replica.handover = {.since = context.now, .progress_at = context.now, .reason = handover.reason};
  if (handover.reason != protocol::Handover::Reason::kLeaving) return;
  replica.leaving = true;
  if (!std::exchange(replica.ready, std::nullopt)) OnExit(context, replica, handover.exit);
  replica.member = replica.sits_out = false;
}

void Job::OnLeave(const Context& context, Replica& replica, const protocol::Leave& leave) {
  if (leave.finished.has_value() && replica.has_name) return Finish(context, *leave.finished);
  if (!replica.ready.has_value()) OnExit(context, replica, leave.exit);
  replica.member = false;
  Remove(context, replica.session, leave.reason.empty() ? "left" : "left (" + leave.reason + ")",
         context.now, replica.leaving && leave.reason.empty() ? Phase::kLeft : Phase::kFailed);
}

void Job::Finish(const Context& context, const Version& version) {
  log_.Add(context, absl::StrCat("finished at step ", version.step.value()));
  forget_at_ = context.now + context.settings.memory;
  for (const Run& run : std::exchange(runs_, {}))
    context.finished_runs.Add(run, version, forget_at_);
  has_finished_ = true;
  for (const Replica& replica : replicas_.all()) {
    context.effects.SendLast(replica.session,
                             protocol::Finished{version, replica.late.has_value()});
    if (replica.has_name)
      log_.history().Enter(replica.name(), Phase::kLeft, context.now, "finished");
  }
  known_step_ = version.step;
  replicas_ = {};
  quorum_.Forget();
  departed_ = {};
  failures_.clear();
  faults_ = {};
  search_ = {};
  lateness_ = {};
  handovers_ = {};
  log_.TakeCauses();
}

void Job::Refuse(const Context& context, const std::vector<Refusal>& refusals) {
  for (const auto& [session, reason] : refusals) {
    context.Send(session, protocol::Refused{reason});
    replicas_.Find(session)->version.reset();  // Whatever it holds is not this job's.
    Remove(context, session, absl::StrCat("was refused (", reason.message(), ")"), context.now);
  }
}

void Job::Remove(const Context& context, SessionId session, const std::string& what,
                 absl::Time may_return_until, Phase phase) {
  const Replica gone = replicas_.Remove(session);
  const ReplicaName& name = gone.hello.replica;
  context.effects.closures.push_back(session);
  forget_at_ = context.now + context.settings.memory;
  if (!gone.detached) presences_.StopAwaiting(gone.hello);
  const std::string line = absl::StrCat(name.text, " ", what);
  if (!gone.has_name) return log_.Add(context, "a second replica named " + line);

  faults_.Forget(name);
  log_.history().Enter(name.text, phase, context.now, Printable(what, kMaxReasonBytes));
  const bool was_in_quorum = quorum_.exists() && quorum_.names().contains(name);
  was_in_quorum ? log_.AddCause(context, line) : log_.Add(context, line);
  if (gone.member) {
    quorum_.Revoke(context, line);
    search_.OnDeath(name);
  }
  if (gone.step() >= departed_.step) departed_ = {Step(gone.step()), name.text, may_return_until};
  if (Replica* next = replicas_.NextFor(name)) GiveName(context, *next);
}

void Job::RemoveDetached(const Context& context) {
  std::vector<Replica*> detached;
  for (Replica& replica : replicas_.all()) {
    if (replica.detached) detached.push_back(&replica);
  }
  for (Replica* replica : detached) {
    if (!presences_.Has(replica->hello)) {
      Remove(context, replica->session, "lost its connection",
             context.now + context.settings.heartbeat_timeout);
    } else if (context.now >= replica->expires_at && presences_.UsesAnother(replica->hello)) {
      const std::string what = "uses another lighthouse";
      if (std::exchange(replica->member, false))
        quorum_.Revoke(context, replica->name() + " " + what);
      Remove(context, replica->session, what, context.now, Phase::kLeft);
      forget_at_ = context.now;  // If it was the last, the job is not abandoned but elsewhere.
    }
  }
}

void Job::DealWithLateness(const Context& context) {
  const std::vector<Replica*> named = replicas_.Named();
  const Settings& settings = context.settings;
  for (Replica* late : lateness_.FindLate(named, MinReplicas(settings), settings)) {
    quorum_.LeaveOut(context, *late,
                     "is left out: it has kept the others waiting for " + Rounded(late->pace.span));
  }
  if (!quorum_.runs()) return;
  for (const Replica* overdue : lateness_.FindOverdue(named, settings, context.now)) {
    const std::string reason =
        "it was left out for being late " + Rounded(context.now - overdue->late->since) + " ago";
    log_.Add(context, absl::StrCat(overdue->name(), " is told to end, as ", reason));
    context.Send(overdue->session, protocol::Overdue{reason});
  }
}

int Job::MinReplicas(const Settings& settings) const {
  const Replica* reference = replicas_.Reference();
  return std::max(settings.min_replicas, reference != nullptr ? reference->hello.min_replicas : 1);
}

void Job::Advance(const Context& context) {
  const Settings& settings = context.settings;
  JudgeFailures(context);
  if (settings.all_replicas > 0 && std::ssize(replicas_.Named()) >= settings.all_replicas) {
    reconnect_until_ = absl::InfinitePast();
  }
  Situation situation = {.elsewhere = presences_.Count(replicas_, context.now),
                         .departed = departed_,
                         .just_started = context.now < reconnect_until_,
                         .has_standbys = presences_.size() > 0,
                         .may_keep = [this](Step step) { return search_.MayKeep(step); },
                         .now = context.now};
  const bool all_are_here = !situation.just_started && situation.elsewhere.empty();
  if (all_are_here) {
    Refuse(context, Misfits(replicas_));
    Refuse(context, Stateless(replicas_));
  }
  const std::vector<Replica*> named = replicas_.Named();
  const Replica* reference = replicas_.Reference();
  situation.replicas.assign(named.begin(), named.end());
  situation.absent = quorum_.Absent();
  situation.absent_leader = AbsentLeader(named, context.now);
  situation.policy = {.min_replicas = MinReplicas(settings),
                      .max_replicas = reference != nullptr ? reference->hello.max_replicas : 0,
                      .faults = faults_.Faults(context.now)};

  Decision decision = DecideOnQuorum(context, situation);
  waits_ = {.for_quorum = std::move(decision.waiting)};
  if (decision.quorum.has_value()) {
    absl::Duration computed;
    for (const Replica* replica : decision.chosen) computed += replica->pace.compute_time;
    const auto quorum = quorum_.Install(context, std::move(decision), std::exchange(departed_, {}));
    known_step_ = quorum->version.step;
    search_.OnQuorum(quorum);
    handovers_.OnQuorum();
    explainer_.OnQuorum();
    log_.history().OnQuorum(quorum->intent.assigned_by.has_value() ? computed : absl::Duration());
    UpdateHistory(replicas_, quorum_, waits_, context.now, log_.history());
  }
  handovers_.Answer({named, quorum_.runs(), situation.policy.min_replicas}, settings, context.now,
                    context.effects);

  // Who would be in the next quorum, if the members all asked for one now?
  std::erase_if(situation.replicas, [](auto* r) { return !r->member && !r->ready.has_value(); });
  Selection next = Choose(situation.replicas, situation.policy);
  if (all_are_here) {
    quorum_.AskForChange(context, next, situation.absent_leader != nullptr);
  }
  for (auto& [replica, reason] : next.standby) {
    if (!replica->member) waits_.on_standby[replica->session] = std::move(reason);
  }
  const auto is_held_up = [this](const Replica* replica) {
    return replica->ready.has_value() && !waits_.on_standby.contains(replica->session);
  };
  if (std::ranges::none_of(situation.replicas, is_held_up)) waits_.for_quorum.clear();
}

Decision Job::DecideOnQuorum(const Context& context, Situation& situation) {
  for (;;) {
    Decision decision = Decide(situation, context.settings);
    for (const auto& [declined, reason] : decision.declined) {
      Replica& replica = *replicas_.Find(declined->session);
      const char* wish = replica.underway() ? "keep its step" : "finish its heal";
      log_.Add(context, absl::StrCat(replica.name(), " cannot ", wish, ": ", reason));
      replica.ready.reset();
      replica.ready_at = absl::InfiniteFuture();
      context.Send(replica.session, protocol::Declined{replica.sequence, reason});
    }
    if (!decision.declined.empty()) continue;
    if (!decision.quorum.has_value()) return decision;

    const auto all_say = [&](bool protocol::Ready::* field) {
      return std::ranges::all_of(decision.chosen, [=](auto* r) { return (*r->ready).*field; });
    };
    const auto finding = search_.Conclude(
        *decision.quorum,
        {all_say(&protocol::Ready::assigns_samples), all_say(&protocol::Ready::makes_up)});
    if (finding.has_value()) log_.Add(context, finding->text);
    if (!finding.has_value() || !finding->bench.has_value()) {
      search_.Plan(*decision.quorum);
      return decision;
    }
    faults_.Bench(*finding->bench, finding->text, context.now, context.settings);
    situation.policy.faults = faults_.Faults(context.now);
  }
}

}  // namespace stayline::lighthouse
