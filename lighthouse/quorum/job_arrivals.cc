// How replicas come to a job and go from it: names, refusals, deaths, and the job's end.

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "lighthouse/quorum/job.h"
#include "protocol/checks.h"

namespace stayline::lighthouse {
namespace {

// The sessions of the replicas that satisfy `predicate`, for loops that remove some.
template <typename Predicate>
std::vector<SessionId> SessionsWhere(const std::map<SessionId, Replica>& replicas,
                                     Predicate predicate) {
  std::vector<SessionId> sessions;
  for (const auto& [session, replica] : replicas) {
    if (predicate(replica)) sessions.push_back(session);
  }
  return sessions;
}

absl::Status NameTaken(const std::string& job, const Replica& replica) {
  return Error(
      kNameTaken, "job '", job, "' already has a live replica named '", replica.name(),
      "'; use another STAYLINE_REPLICA or STAYLINE_JOB (with stayline run, --name or --job)");
}

}  // namespace

void Job::OnHello(const Context& context, SessionId session, const protocol::Hello& hello) {
  forget_at_ = context.now + context.settings.memory;
  if (const std::optional<Version> last = context.finished_runs.Find(Run::Of(hello), context.now)) {
    has_finished_ = true;
    if (runs_.empty()) known_step_ = last->step;
    Log(context, hello.replica.text + " came after its run had finished");
    context.effects.SendLast(session, protocol::Finished{*last});
    return;
  }
  Replica* const owner = OwnerOf(hello.replica);
  if (owner == nullptr && std::ssize(replicas_) >= protocol::kMaxReplicas) {
    context.effects.SendLast(
        session, protocol::Refused{Error(kExhausted, "job '", name_, "' is at the limit of ",
                                         protocol::kMaxReplicas, " replicas")});
    return;
  }

  Replica& replica =
      replicas_[session] = {.session = session,
                            .hello = hello,
                            .version = hello.standing.version,
                            .connected_at = context.now,
                            .heard_at = context.now,
                            .expires_at = context.now + context.settings.heartbeat_timeout,
                            .shrink_only = hello.standing.shrink_only,
                            .sequence = hello.sequence};
  context.effects.deliveries.push_back(
      {session, protocol::Welcome{context.settings.heartbeat_interval()}});

  if (owner == nullptr) {
    GiveName(context, replica);
  } else if (owner->hello.incarnation == hello.incarnation) {
    // The same process, which noticed first that its old stream was broken.
    replica.member = owner->member;
    replica.sits_out = owner->sits_out;
    context.effects.closures.push_back(owner->session);
    replicas_.erase(SessionId(owner->session));
    GiveName(context, replica);
  } else if (context.now < reconnect_until_ && hello.standing.quorum.has_value() &&
             !owner->hello.standing.quorum.has_value()) {
    // A duplicate reached a restarted lighthouse before the replica that is at work did.
    Refuse(context, *owner, NameTaken(name_, *owner));
  } else {
    Log(context,
        replica.name() + " is connected twice; the second waits to see if the first lives");
  }
}

void Job::GiveName(const Context& context, Replica& replica) {
  replica.has_name = true;
  owners_[replica.hello.replica] = replica.session;
  const bool new_run = runs_.insert(Run::Of(replica.hello)).second && !replica.hello.run_id.empty();
  // Its samples may be others.
  if (new_run && replicas_.size() == 1) search_ = {};
  if (replica.hello.predecessor.has_value()) OnPredecessor(replica, *replica.hello.predecessor);
  Resume(context, replica);
  if (replica.ready.has_value()) Note(context, replica.name() + " asked to join");
}

void Job::OnPredecessor(const Replica& replica, const protocol::LastStep& last) {
  // A quorum that has formed since has dealt with that loss.
  if (quorum_.has_value() && !quorum_->names.contains(replica.hello.replica)) return;
  search_.OnLastStep(replica.hello.replica, last);
  if (last.held > departed_.step) departed_ = {.step = last.held, .name = replica.name()};
}

void Job::OnHandover(const Context& context, Replica& replica, const protocol::Handover& handover) {
  OnStanding(context, replica, {.version = handover.version});
  replica.handover = {.since = context.now, .progress_at = context.now, .reason = handover.reason};
  if (handover.reason != protocol::Handover::Reason::kLeaving) return;
  replica.leaving = true;
  if (!std::exchange(replica.ready, std::nullopt)) OnExit(context, replica, handover.exit);
  replica.member = replica.sits_out = false;
}

void Job::OnDisconnect(const Context& context, SessionId session) {
  Remove(context, replicas_.at(session), "lost its connection",
         context.now + context.settings.heartbeat_timeout);
  AdvanceSoon(context);
}

void Job::OnLeave(const Context& context, Replica& replica, const protocol::Leave& leave) {
  if (leave.finished.has_value() && replica.has_name) {
    Finish(context, *leave.finished);
    return;
  }
  if (!replica.ready.has_value()) OnExit(context, replica, leave.exit);
  replica.member = false;
  Remove(context, replica, leave.reason.empty() ? "left" : "left (" + leave.reason + ")",
         context.now, replica.leaving && leave.reason.empty() ? Phase::kLeft : Phase::kFailed);
}

absl::StatusOr<std::vector<ReplicaName>> Job::OnDismiss(const Context& context,
                                                        const protocol::DismissRequest& request) {
  std::set<ReplicaName> names(request.replicas.begin(), request.replicas.end());
  std::vector<std::string> known;
  for (const auto& [name, session] : owners_) {
    known.push_back(name.text);
    if (request.replicas.empty()) names.insert(name);
  }
  if (known.empty()) return Error(kBadArgument, "job '", name_, "' has no replicas");
  for (const ReplicaName& name : names) {
    if (owners_.contains(name)) continue;
    return Error(kBadArgument, "job '", name_, "' has no replica '", name.text, "'; it has ",
                 JoinNames(known));
  }
  if (!request.kill && !request.force) RETURN_IF_ERROR(CheckStateSurvives(names));

  for (const ReplicaName& name : names) {
    Replica& replica = *OwnerOf(name);
    if (request.kill) {
      context.effects.deliveries.push_back({replica.session, protocol::Kill{}});
      Remove(context, replica, "was killed by an operator", context.now);
    } else {
      context.effects.deliveries.push_back({replica.session, protocol::Drain{}});
      Note(context, name.text + " is being drained");
    }
  }
  Advance(context);
  return std::vector(names.begin(), names.end());
}

absl::Status Job::CheckStateSurvives(const std::set<ReplicaName>& leavers) const {
  bool at_stake = false;
  for (const auto& [name, session] : owners_) {
    const Replica& replica = replicas_.at(session);
    if (!replica.member && (known_step_ == 0 || replica.step() < known_step_)) continue;
    const bool named = leavers.contains(name);
    const bool saves = replica.hello.keeps_checkpoints || replica.hello.auto_saves;
    if (saves || (!named && !replica.leaving)) return absl::OkStatus();
    at_stake |= named;
  }
  if (!at_stake) return absl::OkStatus();
  return Error(kBadArgument, "that would lose the state of job '", name_,
               "', which no other replica holds and no checkpoint would keep; to do it anyway, add "
               "--force");
}

void Job::Finish(const Context& context, const Version& version) {
  Log(context, absl::StrCat("finished at step ", version.step.value()));
  forget_at_ = context.now + context.settings.memory;
  for (const Run& run : runs_) context.finished_runs.Add(run, version, forget_at_);
  has_finished_ = true;
  for (const auto& [session, replica] : replicas_) {
    context.effects.SendLast(session, protocol::Finished{version});
    if (replica.has_name) history_.Enter(replica.name(), Phase::kLeft, context.now, "finished");
  }
  known_step_ = version.step;
  runs_.clear();
  replicas_.clear();
  owners_.clear();
  quorum_.reset();
  departed_ = {};
  faults_ = {};
  search_ = {};
  handovers_ = {};
  causes_.clear();
}

void Job::ExtendDeadlines(const Context& context) {
  const absl::Time until = context.now + context.settings.heartbeat_timeout;
  for (auto& [session, replica] : replicas_) replica.expires_at = until;
  if (quorum_.has_value()) quorum_->absent_until = until;
}

void Job::DropSilent(const Context& context) {
  const auto silent = [&](const Replica& replica) { return context.now >= replica.expires_at; };
  for (const SessionId session : SessionsWhere(replicas_, silent)) {
    Remove(context, replicas_.at(session),
           "sent no heartbeat for " + absl::FormatDuration(context.settings.heartbeat_timeout),
           context.now);
  }
}

void Job::RefuseDuplicates(const Context& context) {
  // The margin allows for a dead owner's last heartbeat, which may have been on its way.
  const auto duplicate = [&](const Replica& replica) {
    return !replica.has_name && OwnerOf(replica.hello.replica)->heard_at >
                                    replica.connected_at + context.settings.heartbeat_interval();
  };
  for (const SessionId session : SessionsWhere(replicas_, duplicate)) {
    Replica& replica = replicas_.at(session);
    Refuse(context, replica, NameTaken(name_, replica));
  }
}

void Job::RefuseMisfits(const Context& context) {
  const Replica* reference = Reference();
  const auto joiner = [](const Replica& replica) {
    return replica.has_name && replica.layout.has_value() && !replica.member;
  };
  for (const SessionId session : SessionsWhere(replicas_, joiner)) {
    Replica& replica = replicas_.at(session);
    absl::Status fit = protocol::CheckShardCount(replica.hello, reference->hello);
    fit.Update(
        protocol::CheckLayout(*replica.layout, *reference->layout, reference->hello.replica));
    if (fit.ok()) continue;
    Refuse(context, replica,
           Reword(fit, absl::StrCat(fit.message(), "; give another experiment its own --job or ",
                                    "STAYLINE_JOB; to change this one on purpose, drain it and ",
                                    "resume it from a checkpoint with --resume_anyway")));
  }
}

// If all that hold a state wait for that of replica 0, that one may have lost its own in a heal
// that broke off. Only a restart gives it one.
void Job::RefuseStateless(const Context& context) {
  const auto holds = [](const auto& entry) { return entry.second.version.has_value(); };
  const auto waits = [&](const auto& entry) {
    return !holds(entry) || entry.second.awaits_first();
  };
  if (std::ranges::none_of(replicas_, holds) || !std::ranges::all_of(replicas_, waits)) return;
  const auto stateless = [](const Replica& r) { return r.ready.has_value() && !r.version; };
  for (const SessionId session : SessionsWhere(replicas_, stateless)) {
    Refuse(context, replicas_.at(session),
           Error(kAborted, "its state is half overwritten, and no replica is left to heal from"));
  }
}

void Job::Refuse(const Context& context, Replica& replica, const absl::Status& reason) {
  context.effects.deliveries.push_back({replica.session, protocol::Refused{reason}});
  replica.version.reset();  // Whatever it holds is not this job's.
  Remove(context, replica, absl::StrCat("was refused (", reason.message(), ")"), context.now);
}

void Job::Remove(const Context& context, Replica& replica, const std::string& what,
                 absl::Time may_return_until, Phase phase) {
  const Replica gone = std::move(replicas_.extract(replica.session).mapped());
  context.effects.closures.push_back(gone.session);
  forget_at_ = context.now + context.settings.memory;
  const std::string line = absl::StrCat(gone.name(), " ", what);
  if (!gone.has_name) {
    Log(context, "a second replica named " + line);
    return;
  }

  owners_.erase(gone.hello.replica);
  faults_.Forget(gone.hello.replica);
  history_.Enter(gone.name(), phase, context.now, Printable(what, kMaxReasonBytes));
  if (quorum_.has_value() && quorum_->names.contains(gone.hello.replica)) {
    Note(context, line);
  } else {
    Log(context, line);
  }
  if (gone.member) {
    Revoke(context, line);
    search_.OnDeath(gone.hello.replica);
  }
  if (gone.step() >= departed_.step) {
    departed_ = {
        .step = Step(gone.step()), .name = gone.name(), .may_return_until = may_return_until};
  }
  for (auto& [session, heir] : replicas_) {
    if (heir.hello.replica != gone.hello.replica) continue;
    GiveName(context, heir);
    return;
  }
}

const Replica* Job::Reference() const {
  const auto standing = [](const Replica& replica) {
    return std::tuple(replica.member, replica.step());
  };
  const Replica* best = nullptr;
  for (const auto& [session, replica] : replicas_) {  // The earliest wins a tie.
    if (!replica.has_name || !replica.layout.has_value()) continue;
    if (best == nullptr || standing(replica) > standing(*best)) best = &replica;
  }
  return best;
}

Replica* Job::OwnerOf(const ReplicaName& name) {
  const auto found = owners_.find(name);
  return found == owners_.end() ? nullptr : &replicas_.at(found->second);
}

}  // namespace stayline::lighthouse
