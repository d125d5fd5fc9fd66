#include "tests/simulation/standby.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "tests/simulation/lighthouse.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {
namespace {

// One way or both.
void Cut(World& world, Lighthouse& lighthouse, int replica, Millis span) {
  const int ways = world.scheduler.Between(1, 3);
  world.scheduler.Trace(world.replicas[replica]->name().text, " is cut off from lighthouse ",
                        std::ranges::find(world.listed, &lighthouse) - world.listed.begin(),
                        " for ", span, " ms");
  if ((ways & 1) != 0) lighthouse.Cut(replica, Lighthouse::Way::kUp, span);
  if ((ways & 2) != 0) lighthouse.Cut(replica, Lighthouse::Way::kDown, span);
}

// Those at which `replicas` have their sessions.
std::set<Lighthouse*> UsedBy(const std::vector<Replica*>& replicas) {
  std::set<Lighthouse*> used;
  for (const Replica* replica : replicas) {
    if (!replica->alive() || replica->stream() == nullptr) continue;
    used.insert(&replica->stream()->lighthouse);
  }
  return used;
}

// Null unless there is just one.
Lighthouse* CommonLighthouse(const World& world) {
  const std::set<Lighthouse*> used = UsedBy(world.replicas);
  return used.size() == 1 ? *used.begin() : nullptr;
}

void Wait(World& world, Millis span) {
  world.scheduler.After(span, [] {});
  world.scheduler.Run(span, [&world] { return world.finished; });
}

// The quorum that the replica is in, and takes for good.
std::optional<QuorumId> QuorumOf(const Replica& replica) {
  return replica.alive() ? replica.rules().MakeHeartbeat().quorum : std::nullopt;
}

Replica& AnyMember(World& world) {
  for (;;) {
    Replica& replica = *world.replicas[world.scheduler.Nonce() % world.replicas.size()];
    if (QuorumOf(replica).has_value()) return replica;
  }
}

}  // namespace

void Partition(World& world, Millis span) {
  for (int replica = 0; replica < world.scenario.replicas; ++replica) {
    for (Lighthouse* lighthouse : world.listed) {
      if (world.scheduler.Chance(40)) Cut(world, *lighthouse, replica, span);
    }
  }
}

void CheckThatAllMeet(World& world) {
  // One that starts meanwhile, as after a sample has crashed it, has not had all that time.
  const std::vector<Replica*> running = world.replicas;
  Wait(world, 3 * kHeartbeatTimeout);
  if (!world.finished && UsedBy(running).size() > 1) {
    throw Violation("G6: the job stays split among its lighthouses");
  }
}

// It is not to train alone at a standby. It draws the others there instead.
void CutOneOff(World& world) {
  const Replica& victim = AnyMember(world);
  Lighthouse* const home = world.homes[victim.index()];
  Cut(world, *home, victim.index(), 5 * kHeartbeatTimeout);
  const auto trains_apart = [&, before = QuorumOf(victim)] {
    return QuorumOf(victim).value_or(*before) != before && CommonLighthouse(world) == nullptr &&
           victim.stream() != nullptr && &victim.stream()->lighthouse != home;
  };
  if (world.scheduler.Run(5 * kHeartbeatTimeout, trains_apart)) {
    throw Violation("G6: a replica that is cut off gets a quorum of its own at a standby");
  }
  if (world.finished) return;
  if (CommonLighthouse(world) == nullptr || CommonLighthouse(world) == home) {
    throw Violation("G6: the job does not move to a lighthouse that all can reach");
  }
  world.Reach("one replica draws the job to a standby");
}

void SplitTheJob(World& world) {
  const Millis span = world.scheduler.Between(1, 6 * kHeartbeatTimeout);
  Partition(world, span);
  Wait(world, span);
  std::set<QuorumId> quorums;
  for (const Replica* replica : world.replicas) {
    if (const std::optional<QuorumId> quorum = QuorumOf(*replica)) quorums.insert(*quorum);
  }
  if (quorums.size() > 1) world.Reach("a partition ends with two quorums");
  CheckThatAllMeet(world);
}

void LoseTheLighthouse(World& world) {
  Scheduler& scheduler = world.scheduler;
  Replica& member = AnyMember(world);
  Lighthouse* const home = world.homes[member.index()];
  const std::optional<QuorumId> quorum = QuorumOf(member);
  scheduler.Trace("the lighthouse in use is lost");
  scheduler.Chance(50) ? home->Crash() : home->Pause(4 * kHeartbeatTimeout);
  if (scheduler.Chance(50)) {
    scheduler.Trace(member.name().text, " dies with it");
    member.Crash(scheduler.Chance(50));
    const auto released = [&] {
      return std::ranges::none_of(world.replicas,
                                  [&](Replica* r) { return QuorumOf(*r) == quorum; });
    };
    // The rest of the two timeouts is for the members to ask, and to be answered.
    if (!scheduler.Run(kHeartbeatTimeout + (3 * kBeat), released)) {
      throw Violation("G6: members wait for one that has died with the lighthouse");
    }
    world.Reach("a member dies with the lighthouse");
    return CheckThatAllMeet(world);
  }
  CheckThatAllMeet(world);
  if (world.finished) return;
  if (CommonLighthouse(world) == home) throw Violation("G6: the job stays at a lost lighthouse");
  if (QuorumOf(member) != quorum) throw Violation("G6: a failover costs the quorum");
  world.Reach("a quorum outlasts a failover");
}

}  // namespace stayline::simulation
