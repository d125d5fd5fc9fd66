#include "lighthouse/quorum/lateness.h"

#include <algorithm>
#include <tuple>

namespace stayline::lighthouse {
namespace {

// The least allowance, in `least_patience`.
constexpr int kLeastAllowance = 3;

absl::Duration Doubled(absl::Duration span, int times) {
  return span * (1 << std::clamp(times, 0, 16));
}

}  // namespace

absl::Duration HealTime(std::span<const Replica* const> replicas) {
  const auto latest = std::ranges::max_element(replicas, {}, [](const Replica* replica) {
    const protocol::Pace& pace = replica->pace;
    return std::tuple(pace.heal_time > absl::ZeroDuration(), pace.healed_to, -pace.heal_time);
  });
  return latest == replicas.end() ? absl::ZeroDuration() : (*latest)->pace.heal_time;
}

const Replica* AbsentLeader(std::span<const Replica* const> replicas, absl::Time now) {
  const auto found = std::ranges::find_if(replicas, [now](const Replica* replica) {
    return replica->late && replica->late->leads &&
           now < replica->late->since + replica->pace.timeout;
  });
  return found == replicas.end() ? nullptr : *found;
}

std::vector<Replica*> Lateness::FindLate(std::span<Replica* const> replicas, int min_replicas,
                                         const Settings& settings) {
  std::vector<Replica*> busy;
  std::vector<const Replica*> waiting;
  for (Replica* replica : replicas) {
    if (replica->member) replica->pace.waits ? waiting.push_back(replica) : busy.push_back(replica);
  }
  if (busy.empty() || std::ssize(waiting) < min_replicas) return {};
  const int64_t step = std::ranges::max(waiting, {}, &Replica::step)->step();
  if (step == last_step_ || std::ranges::max(busy, {}, &Replica::step)->step() > step) return {};

  // One that is left out again and again may only be slow, and has to get through a step to have
  // its share cut.
  const auto times_late = [](const Replica* replica) { return replica->pace.times_late; };
  const int doublings = times_late(std::ranges::max(busy, {}, times_late));
  const absl::Duration least = std::max(settings.least_patience, HealTime(replicas));
  const absl::Duration shortest_busy =
      std::ranges::min(busy, {}, [](auto* r) { return r->pace.span; })->pace.span;
  std::erase_if(waiting, [&](const Replica* replica) {
    const absl::Duration patience = Doubled(std::max(replica->pace.patience, least), doublings);
    return std::min(replica->pace.span, shortest_busy) < patience;
  });
  const auto holds = [step](const Replica* r) { return !r->healing && r->step() == step; };
  if (2 * std::ssize(waiting) < std::ranges::count_if(replicas, &Replica::member) ||
      std::ranges::none_of(waiting, holds)) {
    return {};
  }
  last_step_ = step;
  return busy;
}

std::vector<Replica*> Lateness::FindOverdue(std::span<Replica* const> replicas,
                                            const Settings& settings, absl::Time now) {
  std::vector<Replica*> overdue;
  for (Replica* replica : replicas) {
    if (!replica->late.has_value() || replica->late->told_to_end || replica->pace.waits) continue;
    int& restarts = restarts_[replica->hello.replica];
    const absl::Duration allowance = Doubled(
        std::max(replica->pace.timeout, kLeastAllowance * settings.least_patience), restarts);
    const auto is_ahead = [replica](const Replica* other) {
      return other->member && other->step() > replica->step() + 1;
    };
    // Its heartbeats may lag a step behind, and it must not be the last to hold the state.
    if (now < replica->late->since + allowance || std::ranges::none_of(replicas, is_ahead))
      continue;
    ++restarts;
    replica->late->told_to_end = true;
    overdue.push_back(replica);
  }
  return overdue;
}

}  // namespace stayline::lighthouse
