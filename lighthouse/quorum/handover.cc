#include "lighthouse/quorum/handover.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

namespace stayline::lighthouse {
namespace {

using Reason = protocol::Handover::Reason;

auto Precedence(const Replica* r) { return std::pair(!r->has_tried, r->leads); }

// Whether another replica is saving the same state, or is likely to take it on in a moment.
bool ShouldWait(const Handovers::Job& job, const Replica& replica, const Settings& settings,
                absl::Time now) {
  const auto saves = [&](const Replica* other) {
    return other->handover.has_value() && other->handover->saving &&
           other->step() >= replica.step() &&
           now < other->handover->progress_at + settings.join_timeout;
  };
  if (std::ranges::any_of(job.replicas, saves)) return true;
  const Reason reason = replica.handover->reason;
  if (reason == Reason::kNoQuorum || now >= replica.handover->since + settings.heartbeat_timeout) {
    return false;
  }
  if (reason == Reason::kFinishing) {
    // Whoever saves is the leader from then on.
    return std::ranges::any_of(job.replicas, [&](const Replica* r) {
      return r->member && Precedence(r) > Precedence(&replica);
    });
  }
  const auto carries_on = [&](const Replica* r) { return r->CarriesOn(replica.step()); };
  return std::ranges::count_if(job.replicas, &Replica::stays) >= job.min_replicas &&
         std::ranges::any_of(job.replicas, carries_on);
}

}  // namespace

void Handovers::OnSaved(Replica& replica, bool done) {
  if (!std::exchange(replica.handover, std::nullopt).has_value()) return;
  replica.has_tried = true;
  if (done && (!saved_.has_value() || saved_->step < replica.step())) {
    saved_ = {Step(replica.step()), replica.hello.replica};
  }
}

std::optional<ReplicaName> Handovers::Successor(const Job& job, const Replica& replica) const {
  if (saved_.has_value() && saved_->step >= replica.step()) return saved_->saver;
  const auto holds = [&](const Replica* r) {
    return r != &replica && r->member && r->step() >= replica.step();
  };
  if (job.quorum_runs && replica.handover->reason != Reason::kFinishing &&
      std::ranges::any_of(job.replicas, holds)) {
    return ReplicaName();
  }
  return std::nullopt;
}

void Handovers::Answer(const Job& job, const Settings& settings, absl::Time now,
                       Effects& effects) const {
  std::vector<Replica*> waiting;
  for (Replica* replica : job.replicas) {
    if (replica->handover.has_value() && !replica->handover->saving) waiting.push_back(replica);
  }
  std::ranges::stable_sort(waiting, std::greater(),
                           [](const Replica* r) { return std::pair(r->step(), Precedence(r)); });
  for (Replica* replica : waiting) {
    Replica::Handover& handover = *replica->handover;
    if (const std::optional<ReplicaName> successor = Successor(job, *replica)) {
      replica->handover.reset();
      effects.deliveries.push_back({replica->session, protocol::Released{*successor}});
    } else if (!ShouldWait(job, *replica, settings, now)) {
      handover.saving = true;
      handover.progress_at = now;
      effects.deliveries.push_back({replica->session, protocol::Save{}});
    } else if (now >= handover.progress_at + settings.heartbeat_interval()) {
      handover.progress_at = now;
      effects.deliveries.push_back({replica->session, protocol::Progress{}});
    }
  }
}

}  // namespace stayline::lighthouse
