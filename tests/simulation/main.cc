// simulate: runs the real state machines of replicas and lighthouse through seeded faults.
// docs/internals/testing.md says how.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <set>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"

#include "tests/simulation/lighthouse.h"
#include "tests/simulation/nemesis.h"
#include "tests/simulation/replica.h"
#include "tests/simulation/standby.h"

ABSL_FLAG(uint64_t, first, 0, "The first seed");
ABSL_FLAG(uint64_t, seeds, 5000, "How many to run");
ABSL_FLAG(int64_t, replay, -1, "Run this one seed, and print all that happens");

namespace stayline::simulation {
namespace {

constexpr Millis kFaultyTime = 5000;
// Enough for a replica that was left out twice for a fault to get its next try.
constexpr Millis kPatience = 60000;
// The replicas' rare branches. A run that misses any branch fails.
constexpr std::array kBranches = {"a ballot reaches only some",
                                  "a copy of an old ready arrives",
                                  "a bad sample is skipped",
                                  "a quorum carries a leaver's state on",
                                  "a read-only step is taken alone",
                                  "a replica saves before it goes",
                                  "a replica saves with no word from a lighthouse",
                                  "another replica has saved for a leaver",
                                  "some samples are tried by themselves",
                                  "a gradient is reduced again",
                                  "a heal is staged",
                                  "a heal leaves no version",
                                  "a heal outlasts its quorum",
                                  "a kept step commits",
                                  "a joiner takes a share",
                                  "a lost share is split",
                                  "a share cannot be made up",
                                  "a step has no leader",
                                  "lost batches are replayed",
                                  "shares follow speed",
                                  "a replica begins a step that others keep",
                                  "an offer is turned down",
                                  "damage is found before a save",
                                  "some sit out a read-only step",
                                  "a replica loses a shard",
                                  "a snapshot is read from memory",
                                  "a snapshot is dropped",
                                  "a follower keeps a snapshot",
                                  "a replica moves to a better lighthouse",
                                  "a replica leaves a lighthouse that has ended its stream",
                                  "a replica leaves a lighthouse that is silent",
                                  "one replica draws the job to a standby",
                                  "a partition ends with two quorums",
                                  "a member dies with the lighthouse",
                                  "a quorum outlasts a failover",
                                  "the job finishes"};

// Whether all replicas that have a place train together, and none of them is about to stop.
bool IsSteady(World& world) {
  const Scenario& scenario = world.scenario;
  const int places = scenario.max_replicas > 0 ? scenario.max_replicas : scenario.replicas;
  return places == std::ranges::count_if(world.replicas, [&](Replica* replica) {
           const protocol::MemberRules& rules = replica->rules();
           return replica->alive() && !rules.change_is_due() &&
                  std::ssize(rules.slot()->quorum->members) == places &&
                  !rules.slot()->quorum->leader_away && rules.version().has_value() &&
                  rules.version()->committed_by == rules.slot()->quorum->id;
         });
}

bool AreAlike(const World& world) {
  std::set<std::pair<int, uint64_t>> damage;
  for (Replica* replica : world.replicas) {
    for (int shard = 0; shard < world.scenario.shards && replica->rules().slot(); ++shard) {
      damage.emplace(shard, replica->shard(shard).model().damage);
    }
  }
  return std::ssize(damage) == world.scenario.shards;
}

// A member hangs for good. The others are to go on, and it is to be replaced.
void HangOne(World& world) {
  Scheduler& scheduler = world.scheduler;
  const auto is_member = [](Replica* replica) { return replica->rules().slot().has_value(); };
  if (std::ranges::count_if(world.replicas, is_member) <= world.scenario.min_replicas) return;
  Replica& victim = **std::ranges::find_if(world.replicas, is_member);
  scheduler.Trace("the training thread of ", victim.name().text, " hangs for good");
  victim.shard(0).Hang(10 * kPatience);
  if (!scheduler.Run(kPatience, [&] { return world.finished || !victim.alive(); })) {
    throw Violation("G11: a replica that hangs is never ended");
  }
  if (!scheduler.Run(kPatience, [&] { return world.finished || IsSteady(world); })) {
    throw Violation("G11: a replica that was ended never gets back in");
  }
}

// One fault at a time, each with its bound.
void TryTheStandbys(World& world) {
  Scheduler& scheduler = world.scheduler;
  const auto is_steady = [&] { return world.finished || IsSteady(world); };
  for (const auto fault : {CutOneOff, SplitTheJob, LoseTheLighthouse}) {
    CheckThatAllMeet(world);
    if (!scheduler.Run(kPatience, is_steady))
      throw Violation("G8: some replica never gets back in");
    if (world.finished || world.scenario.last_step > 0) return;
    fault(world);
    const int64_t commits = world.commits;
    if (!scheduler.Run(5 * kHeartbeatTimeout, [&] { return world.commits > commits; })) {
      throw Violation("G6: all are at one lighthouse again, and no step commits");
    }
  }
}

void Simulate(uint64_t seed, bool trace, Tally& tally) {
  World world(seed, trace, tally);
  Scheduler& scheduler = world.scheduler;
  const auto commits_more = [&world](int64_t count) {
    return
        [&world, goal = world.commits + count] { return world.finished || world.commits >= goal; };
  };
  Nemesis nemesis(world);
  scheduler.Run(kFaultyTime, [] { return false; });

  nemesis.Relent();
  scheduler.Run(world.faults_end_at - scheduler.now(), [&] { return world.finished; });
  if (!world.listed.empty()) CheckThatAllMeet(world);
  const bool poisoned = world.scenario.poison != Scenario::Poison::kNone;
  if (poisoned && !scheduler.Run(kPatience, [&] { return world.finished || world.skipped; })) {
    throw Violation("G8: the job never gets past a bad sample");
  }
  world.cured = true;
  if (!scheduler.Run(kPatience, commits_more(1))) throw Violation("G8: no step commits");
  if (!scheduler.Run(kPatience, [&] { return world.finished || IsSteady(world); })) {
    throw Violation("G8: some replica never gets back in");
  }
  const auto sound = [&] { return world.finished || (IsSteady(world) && AreAlike(world)); };
  if (!scheduler.Run(kPatience, sound)) throw Violation("G10: damage is never found");
  if (!world.finished && scheduler.Chance(20)) HangOne(world);
  if (!world.listed.empty()) return TryTheStandbys(world);

  // A quorum that has been asked to end before the job does needs the lighthouse for the next.
  const auto awaits_joiner = [](Replica* replica) {
    const protocol::MemberRules& rules = replica->rules();
    return rules.slot() && rules.Vote({protocol::StepKind::kFinish}, {}).wants_change != 0;
  };
  if (world.finished ||
      (world.scenario.last_step > 0 && std::ranges::any_of(world.replicas, awaits_joiner))) {
    return;
  }
  scheduler.Trace("the lighthouse stops");
  world.homes[0]->Crash();
  if (!scheduler.Run(kPatience, commits_more(2 * world.scenario.replicas))) {
    throw Violation("G6: training stops with the lighthouse");
  }
  if (world.finished) return;

  // With a lighthouse, even a death that closes no connection is noticed long before a timeout.
  std::ranges::fill(world.homes, &world.past_lighthouses.emplace_back(world));
  scheduler.Run(kHeartbeatTimeout + kBeat, [] { return false; });
  Replica& victim = *world.replicas[scheduler.Nonce() % world.replicas.size()];
  const bool was_steady = IsSteady(world) && victim.rules().slot().has_value();
  const QuorumId doomed = was_steady ? victim.rules().slot()->quorum->id : QuorumId();
  scheduler.Trace(victim.name().text, " vanishes");
  victim.Crash(true);
  const auto released = [&] {
    return std::ranges::none_of(world.replicas, [&](Replica* replica) {
      const protocol::MemberRules& rules = replica->rules();
      return replica->alive() && rules.slot().has_value() && rules.slot()->quorum->id == doomed &&
             rules.revocation().ok();
    });
  };
  if (!scheduler.Run(kHeartbeatTimeout + 3 * kBeat, released)) {
    throw Violation("G5: a member still waits for a dead one after the heartbeat timeout");
  }
}

int Main() {
  const int64_t replay = absl::GetFlag(FLAGS_replay);
  const uint64_t first = replay >= 0 ? replay : absl::GetFlag(FLAGS_first);
  const uint64_t seeds = replay >= 0 ? 1 : absl::GetFlag(FLAGS_seeds);
  Tally tally;
  for (const char* branch : kBranches) tally[branch] = 0;
  for (uint64_t seed = first; seed < first + seeds; ++seed) {
    try {
      Simulate(seed, replay >= 0, tally);
    } catch (const Violation& violation) {
      std::cout << "violation of " << violation.what() << "\nreplay it with: simulate --replay "
                << seed << "\n";
      return EXIT_FAILURE;
    }
  }
  std::cout << "G1 to G11 held for " << seeds << " seeds from " << first << ".\n";
  if (replay >= 0) return EXIT_SUCCESS;
  for (const auto& [branch, count] : tally) {
    std::cout << absl::StrFormat("%10d  %s\n", count, branch);
  }
  if (std::ranges::all_of(tally, [](const auto& branch) { return branch.second > 0; })) {
    return EXIT_SUCCESS;
  }
  std::cout << "Some rare branch was never reached.\n";
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace stayline::simulation

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  return stayline::simulation::Main();
}
