// What a job says of itself: to replicas that wait, and to those who watch it.

#include <algorithm>
#include <utility>

#include "lighthouse/quorum/job.h"

namespace stayline::lighthouse {
namespace {

const char* StateOf(const Replica& replica, bool quorum_runs) {
  if (!replica.has_name) return "duplicate";
  if (replica.ready.has_value()) return "waiting";
  if (replica.handover.has_value() && replica.handover->saving) return "saving";
  if (replica.member && quorum_runs) return "training";
  return replica.sequence == 0 ? "starting" : "idle";
}

}  // namespace

// Only on ticks, so that the many short-lived reasons of a healthy change are not sent to everyone.
// A large job's change outlasts many ticks, so that is explained more rarely still.
void Job::ExplainWait(const Context& context) {
  if (context.now < explain_at_) return;
  explain_at_ = context.now + absl::Milliseconds(replicas_.size());
  if (std::exchange(logged_waiting_, waiting_) != waiting_ && !waiting_.empty()) {
    Log(context, "no new quorum yet: " + waiting_);
  }
  for (auto& [session, replica] : replicas_) {
    if (!replica.ready.has_value()) continue;
    protocol::Waiting waiting = {waiting_};
    if (!replica.has_name) waiting = {"waiting for an earlier replica of this name to time out"};
    if (standby_.contains(session)) waiting = {.reason = standby_.at(session), .standby = true};
    if (std::exchange(replica.told, waiting) == waiting) continue;
    if (waiting.standby) Log(context, replica.name() + " is on standby: " + waiting.reason);
    context.effects.deliveries.push_back({session, waiting});
  }
}

void Job::CountSteps(const Replica& replica, const std::optional<Version>& reported) {
  if (replica.member && reported.has_value() && reported->step > known_step_) {
    history_.OnSteps(reported->step - std::max<int64_t>(known_step_, 0));
  }
}

void Job::UpdateHistory(const Context& context) {
  int members = 0;
  int training = 0;
  for (auto& [session, replica] : replicas_) {
    if (!replica.has_name) continue;
    const Phase phase = PhaseOf(replica);
    members += replica.incumbent() ? 1 : 0;
    training += phase == Phase::kTraining ? 1 : 0;
    if (std::exchange(replica.phase, phase) == phase) continue;
    history_.Enter(replica.name(), phase, context.now,
                   phase == Phase::kStandby ? standby_.at(session) : "");
  }
  history_.OnTick(context.now, training, members - training);
}

Phase Job::PhaseOf(const Replica& replica) const {
  if (standby_.contains(replica.session)) return Phase::kStandby;
  if (!replica.member || quorum_->ending) return Phase::kWaiting;
  return replica.healing ? Phase::kHealing : Phase::kTraining;
}

protocol::JobStatus Job::Status(absl::Time now) const {
  protocol::JobStatus status = {
      .name = name_, .step = known_step_, .waiting = waiting_, .figures = history_.figures()};
  const bool quorum_runs = quorum_.has_value() && !quorum_->ending;
  if (quorum_runs) {
    status.state = "training";
    status.quorum = quorum_->id;
    for (const auto& [session, replica] : replicas_) {
      // Three heartbeats in a row are missing.
      if (replica.member &&
          now - replica.heard_at > (replica.expires_at - replica.heard_at) * 3 / 8) {
        status.waiting =
            replica.name() + " has fallen silent, and will be left out at the heartbeat timeout";
      }
    }
  } else if (!replicas_.empty()) {
    status.state = "waiting";
    if (waiting_.empty()) status.waiting = "no replica has asked for a quorum yet";
  } else {
    status.state = runs_.empty() && has_finished_ ? "finished" : "idle";
  }
  for (const auto& [session, replica] : replicas_) {
    status.replicas.push_back(
        {.name = replica.hello.replica,
         .state = standby_.contains(session) ? "standby" : StateOf(replica, quorum_runs),
         .silent = now - replica.heard_at,
         .healing = PhaseOf(replica) == Phase::kHealing,
         .reason = standby_.contains(session) ? standby_.at(session) : ""});
    if (replica.version.has_value()) status.replicas.back().step = replica.version->step;
  }
  std::ranges::stable_sort(status.replicas, {}, &protocol::ReplicaStatus::name);
  return status;
}

}  // namespace stayline::lighthouse
