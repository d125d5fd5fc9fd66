#include "protocol/work_assignment.h"

#include <algorithm>

#include "base/hash.h"

namespace stayline::protocol {
namespace {

bool HasShare(const WorkAssignment& assignment, const Member& member) {
  return assignment.to_all ||
         assignment.quorum->members[*RankIn(*assignment.quorum, member.name)].contributes;
}

}  // namespace

std::optional<Rank> RankIn(const Quorum& quorum, const ReplicaName& name) {
  const auto found = std::ranges::find(quorum.members, name, &Member::name);
  if (found == quorum.members.end()) return std::nullopt;
  return Rank(static_cast<int>(found - quorum.members.begin()));
}

void WorkAssignment::Describe(const Quorum& among, const ReplicaName& self, StepInfo& step) const {
  step.quorum = among.id;
  step.rank = *RankIn(among, self);
  step.is_leader = step.rank == among.leader && !among.leader_away;
  step.members.clear();
  step.contributors.clear();
  step.speeds.clear();
  for (const Member& member : among.members) {
    if (HasShare(*this, member)) step.contributors.emplace_back(step.members.size());
    if (!speeds.empty()) step.speeds.push_back(speeds[*RankIn(*quorum, member.name)]);
    step.members.push_back(member.name);
  }
  step.contributes = std::ranges::binary_search(step.contributors, step.rank);
  step.skipped.clear();
  if (step.read_only || step.number != quorum->version.step) return;
  step.trial = quorum->trial;
  for (const BadSample& bad : quorum->bad_samples) step.skipped.push_back(bad.sample);
}

bool WorkAssignment::Covers(const Quorum& later) const {
  return std::ranges::all_of(later.members, [this](const Member& member) {
    return member.holds && RankIn(*quorum, member.name).has_value();
  });
}

bool WorkAssignment::LeavesEnoughIn(const Quorum& later) const {
  const auto has_share = [this](const Member& member) { return HasShare(*this, member); };
  return std::ranges::count_if(later.members, has_share) >= later.min_replicas;
}

uint64_t WorkAssignment::Digest() const { return Hash(BytesOf(quorum->id), to_all ? 1 : 0); }

}  // namespace stayline::protocol
