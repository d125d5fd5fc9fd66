#include "lighthouse/quorum/quorum_tracker.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

#include "base/text.h"

namespace stayline::lighthouse {
namespace {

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

std::vector<std::string> QuorumTracker::Absent() const {
  std::vector<std::string> absent;
  if (!exists()) return absent;
  for (const ReplicaName& name : latest_->absent) absent.push_back(name.text);
  return absent;
}

void QuorumTracker::LeaveOut(const Context& context, Replica& member, const std::string& why) {
  const std::string reason = absl::StrCat(member.name(), " ", why);
  context.Send(member.session, protocol::Revoked{id(), Printable(reason, kMaxReasonBytes), true});
  member.member = false;
  member.late = {.since = context.now, .leads = member.leads};
  log_.AddCause(context, reason);
  Revoke(context, reason);
}

void QuorumTracker::LeaveOutLateMembers(const Context& context) {
  for (Replica& replica : replicas_.all()) {
    if (!replica.member || replica.ready.has_value()) continue;
    replica.leads = false;  // It has timed out.
    LeaveOut(context, replica,
             context.now >= replica.awaited_until
                 ? "is left out: it lives, but kept the others waiting past their timeout"
                 : "was not ready within the join timeout");
  }
}

std::shared_ptr<const protocol::Quorum> QuorumTracker::Install(const Context& context,
                                                               Decision decision,
                                                               const Departed& departed) {
  LeaveOutLateMembers(context);
  protocol::Quorum& quorum = *decision.quorum;
  quorum.id = {.counter = ++highest_counter_, .nonce = context.draw_nonce()};
  if (quorum.lost_step > quorum.version.step) {
    log_.Add(context,
             absl::StrCat("going back from step ", quorum.lost_step.value(), ", which ",
                          departed.step == quorum.lost_step ? departed.name + " took with it"
                                                            : "no member holds"));
  }
  const std::string causes = log_.TakeCauses();
  if (!quorum.trial.has_value()) log_.Add(context, Describe(quorum) + ", because " + causes);

  latest_ = {.id = quorum.id,
             .version = quorum.version,
             .for_finishing = quorum.intent.kind == protocol::StepKind::kFinish,
             .for_trial = quorum.trial.has_value()};
  for (Replica& replica : replicas_.all()) {
    if (replica.late.has_value()) replica.late->leads &= quorum.leader_away;
    replica.member = replica.sits_out = replica.leads = replica.has_tried = false;
    replica.awaited_until = absl::InfiniteFuture();
  }
  for (const Replica* chosen : decision.chosen) replicas_.Find(chosen->session)->sits_out = true;
  auto shared = std::make_shared<const protocol::Quorum>(std::move(quorum));
  for (const protocol::Member& member : shared->members) {
    Replica& replica = *replicas_.OwnerOf(member.name);
    latest_->names.insert(member.name);
    replica.member = true;
    replica.sits_out = false;
    replica.leads = &member == &shared->members[shared->leader];
    replica.leader_away = shared->leader_away;
    replica.healing = !member.holds;
    replica.asked = Replica::Asked::kNothing;
    replica.ready.reset();
    replica.ready_at = absl::InfiniteFuture();
    context.Send(replica.session, protocol::Offer{replica.sequence, shared});
  }
  return shared;
}

void QuorumTracker::Resume(const Context& context, Replica& replica) {
  const ReplicaName& name = replica.hello.replica;
  const std::optional<QuorumId>& claimed = replica.hello.standing.quorum;
  if (claimed.has_value() && (!exists() || *claimed > id())) TakeOver(context, replica);
  if (!exists()) return;
  const bool expected = latest_->absent.erase(name) > 0;
  replica.member |= claimed == id() && names().contains(name);
  if (expected && !replica.member) Revoke(context, name.text + " is no longer in it");
}

void QuorumTracker::TakeOver(const Context& context, const Replica& witness) {
  Revoke(context, witness.name() + " is in a newer quorum");
  for (Replica& other : replicas_.all()) other.member = false;
  const std::set<ReplicaName> members(witness.hello.members.begin(), witness.hello.members.end());
  latest_ = {.id = *witness.hello.standing.quorum,
             .names = members,
             .absent = members,
             .absent_until = context.now + context.settings.heartbeat_timeout};
  log_.Add(context, absl::StrCat("took over quorum ", ToString(id()), " from ", witness.name()));
  // A member that reconnected earlier, and did not claim this quorum, is no longer in it.
  for (const Replica* other : replicas_.Named()) {
    if (other != &witness && latest_->absent.erase(other->hello.replica) > 0) {
      Revoke(context, other->name() + " is no longer in it");
    }
  }
}

void QuorumTracker::OnStanding(const Context& context, Replica& replica,
                               const std::optional<QuorumId>& claimed) {
  replica.healing = replica.healing && replica.version != latest_->version &&
                    replica.step() <= latest_->version.step;
  if (!replica.has_name) return;
  if (replica.version.has_value()) {
    highest_counter_ = std::max(highest_counter_, replica.version->committed_by.counter);
  }
  if (!claimed.has_value()) return;
  highest_counter_ = std::max(highest_counter_, claimed->counter);
  const bool is_latest = replica.member && id() == *claimed;
  if (is_latest && !latest_->revocation.has_value()) return;
  context.Send(replica.session,
               protocol::Revoked{*claimed, is_latest ? *latest_->revocation : "it is out of date"});
}

void QuorumTracker::OnProgress(const Context& context) {
  if (context.now < latest_->progress_told_at + context.settings.heartbeat_interval() / 2) return;
  latest_->progress_told_at = context.now;
  for (Replica& replica : replicas_.all()) {
    if (!replica.member) continue;
    context.Send(replica.session, protocol::Progress{});
    // Those that keep their step go on serving, so the join timeout is not to cut the heal short.
    if (replica.underway()) replica.ready_at = context.now;
  }
}

void QuorumTracker::OnExit(const Context& context, const Replica& member,
                           const protocol::Exit& exit) {
  if (exit.settled != id()) {
    Revoke(context, absl::StrCat(member.name(), " stepped out (", exit.reason, ")"));
  } else if (runs() && !exit.reason.empty() && !latest_->for_trial) {
    log_.AddCause(context, absl::StrCat("a step did not commit (", exit.reason, ")"));
  }
  latest_->ending = true;
}

void QuorumTracker::OnTick(const Context& context,
                           absl::FunctionRef<bool(const ReplicaName&)> is_gone) {
  if (!exists()) return;
  std::erase_if(latest_->absent, [&](const ReplicaName& name) {
    if (is_gone(name)) {
      Revoke(context, name.text + " is gone");
    } else if (context.now >= latest_->absent_until) {
      Revoke(context, name.text + " did not reconnect");
    } else {
      return false;
    }
    return true;
  });
}

void QuorumTracker::ExtendDeadline(absl::Time until) {
  if (exists()) latest_->absent_until = until;
}

void QuorumTracker::AskForChange(const Context& context, const Selection& next,
                                 bool leader_is_absent) {
  using Asked = Replica::Asked;
  if (!runs()) return;
  Asked wanted = Asked::kNothing;
  if (!std::ranges::all_of(next.chosen, &Replica::member)) wanted = Asked::kToChange;
  for (const Replica& replica : replicas_.all()) {
    if (!replica.has_name) continue;
    if (replica.member && (replica.leaving || (replica.leader_away && !leader_is_absent))) {
      wanted = Asked::kToChange;
    } else if (replica.sequence == 0 && !latest_->for_finishing) {
      wanted = std::max(wanted, Asked::kNotToFinish);
    }
  }
  for (Replica& replica : replicas_.all()) {
    if (!replica.member || replica.asked >= wanted) continue;
    replica.asked = wanted;
    context.Send(replica.session, protocol::ChangeWanted{id(), wanted == Asked::kNotToFinish});
  }
}

void QuorumTracker::Revoke(const Context& context, const std::string& reason) {
  if (!exists() || latest_->revocation.has_value()) return;
  latest_->revocation = Printable(reason, kMaxReasonBytes);
  latest_->ending = true;
  if (!log_.HasCause(reason)) log_.AddCause(context, reason);
  for (const Replica& replica : replicas_.all()) {
    if (!replica.member || replica.ready.has_value()) continue;
    context.Send(replica.session, protocol::Revoked{id(), *latest_->revocation});
  }
}

}  // namespace stayline::lighthouse
