#include "lighthouse/quorum/job_status.h"

#include <algorithm>
#include <utility>

namespace stayline::lighthouse {
namespace {

const char* StateOf(const Replica& replica, bool quorum_runs) {
  if (!replica.has_name) return "duplicate";
  if (replica.late.has_value()) return "late";
  if (replica.ready.has_value()) return "waiting";
  if (replica.handover.has_value() && replica.handover->saving) return "saving";
  if (replica.member && quorum_runs) return "training";
  return replica.sequence == 0 ? "starting" : "idle";
}

Phase PhaseOf(const Replica& replica, const QuorumTracker& quorum, const Waits& waits) {
  if (waits.on_standby.contains(replica.session)) return Phase::kStandby;
  if (!replica.member || !quorum.runs()) return Phase::kWaiting;
  return replica.healing ? Phase::kHealing : Phase::kTraining;
}

// Three heartbeats in a row are missing.
bool HasFallenSilent(const Replica& replica, absl::Time now) {
  return now - replica.heard_at > (replica.expires_at - replica.heard_at) * 3 / 8;
}

}  // namespace

void WaitExplainer::OnTick(const Context& context, const Waits& waits, ReplicaTable& replicas,
                           JobLog& log) {
  // A large job's change outlasts many ticks, so that is explained more rarely still.
  if (context.now < explain_at_) return;
  explain_at_ = context.now + absl::Milliseconds(replicas.size());
  if (std::exchange(logged_, waits.for_quorum) != waits.for_quorum && !logged_.empty()) {
    log.Add(context, "no new quorum yet: " + logged_);
  }
  for (Replica& replica : replicas.all()) {
    if (!replica.ready.has_value()) continue;
    protocol::Waiting waiting = {waits.for_quorum};
    if (!replica.has_name) waiting = {"waiting for an earlier replica of this name to time out"};
    if (waits.on_standby.contains(replica.session)) {
      waiting = {.reason = waits.on_standby.at(replica.session), .standby = true};
    }
    if (std::exchange(replica.told, waiting) == waiting) continue;
    if (waiting.standby) log.Add(context, replica.name() + " is on standby: " + waiting.reason);
    context.Send(replica.session, waiting);
  }
}

void UpdateHistory(ReplicaTable& replicas, const QuorumTracker& quorum, const Waits& waits,
                   absl::Time now, JobHistory& history) {
  int members = 0;
  int training = 0;
  for (Replica& replica : replicas.all()) {
    if (!replica.has_name) continue;
    const Phase phase = PhaseOf(replica, quorum, waits);
    members += replica.incumbent() ? 1 : 0;
    training += phase == Phase::kTraining ? 1 : 0;
    if (std::exchange(replica.phase, phase) == phase) continue;
    history.Enter(replica.name(), phase, now,
                  phase == Phase::kStandby ? waits.on_standby.at(replica.session) : "");
  }
  history.OnTick(now, training, members - training);
}

protocol::JobStatus StatusOf(const JobView& job, absl::Time now) {
  protocol::JobStatus status = {.name = job.log.job(),
                                .state = job.finished ? "finished" : "idle",
                                .step = job.step,
                                .waiting = job.waits.for_quorum,
                                .figures = job.log.history().figures()};
  if (const Replica* reference = job.replicas.Reference()) {
    status.min_replicas = reference->hello.min_replicas;
    status.max_replicas = reference->hello.max_replicas;
  }
  if (job.runs_elsewhere && std::ranges::all_of(job.replicas.all(), &Replica::detached)) {
    status.state = "standby";
    status.waiting.clear();
    return status;
  }
  if (job.quorum.runs()) {
    status.state = "training";
    status.quorum = job.quorum.id();
  } else if (!job.replicas.empty()) {
    status.state = "waiting";
    if (status.waiting.empty()) status.waiting = "no replica has begun a step yet";
  }
  for (const Replica& replica : job.replicas.all()) {
    if (job.quorum.runs() && replica.member && HasFallenSilent(replica, now)) {
      status.waiting =
          replica.name() + " has fallen silent, and will be left out at the heartbeat timeout";
    }
    if (replica.member && replica.leads && !replica.leader_away)
      status.leader = replica.hello.replica;
    const Phase phase = PhaseOf(replica, job.quorum, job.waits);
    const bool standby = phase == Phase::kStandby;
    status.replicas.push_back({.name = replica.hello.replica,
                               .state = standby ? "standby" : StateOf(replica, job.quorum.runs()),
                               .silent = now - replica.heard_at,
                               .healing = phase == Phase::kHealing,
                               .reason = standby ? job.waits.on_standby.at(replica.session) : ""});
    if (replica.pace.slowdown > 1) status.replicas.back().slowdown = replica.pace.slowdown;
    if (replica.version.has_value()) status.replicas.back().step = replica.version->step;
  }
  std::ranges::stable_sort(status.replicas, {}, &protocol::ReplicaStatus::name);
  return status;
}

}  // namespace stayline::lighthouse
