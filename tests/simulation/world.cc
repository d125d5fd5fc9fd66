#include "tests/simulation/world.h"

#include "tests/simulation/lighthouse.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {

Scenario Scenario::Draw(uint64_t seed, Scheduler& scheduler) {
  Scenario scenario = {.replicas = scheduler.Between(2, 5)};
  if (seed % 4 == 1) scenario.listed = seed % 8 == 1 ? 2 : 3;
  scenario.min_replicas = scheduler.Chance(50) ? 1 : scheduler.Between(1, scenario.replicas);
  if (scheduler.Chance(25)) {
    scenario.max_replicas = scheduler.Between(scenario.min_replicas, scenario.replicas);
  }
  scenario.shards = scheduler.Chance(30) ? 2 : 1;
  scenario.init_sync = scheduler.Chance(80);
  scenario.await_first = scenario.init_sync && scheduler.Chance(50);
  scenario.checkpoints = scheduler.Chance(60);
  if (scheduler.Chance(50)) scenario.launchers = scheduler.Between(1, 2);
  if (scheduler.Chance(25)) scenario.poison = static_cast<Poison>(scheduler.Between(1, 3));
  scenario.on_loss = static_cast<LossPolicy>(std::min(scheduler.Between(0, 3), 2));
  if (scheduler.Chance(30)) scenario.validate_every = scheduler.Between(2, 6);
  if (scheduler.Chance(20)) scenario.last_step = scheduler.Between(5, 40);
  scenario.sampler = {.size = kSamples};
  (scheduler.Chance(50) ? scenario.sampler.global_batch : scenario.sampler.replica_batch) =
      scheduler.Between(1, 8);
  scenario.timeout = scheduler.Between(1000, 2500);
  scenario.settings = {
      .join_timeout = absl::Milliseconds(scheduler.Chance(40) ? scheduler.Between(0, 50)
                                                              : scheduler.Between(300, 2000)),
      .heartbeat_timeout = absl::Milliseconds(kHeartbeatTimeout),
      .least_patience = absl::Milliseconds(3 * kBeat)};
  scenario.longest_step = scheduler.Between(40, 200);
  scenario.longest_hop = scheduler.Between(0, 15);
  scenario.straggler = scheduler.Between(0, 2 * scenario.replicas);
  if (scheduler.Chance(20)) {
    scenario.slow = scheduler.Between(0, scenario.replicas - 1);
    scenario.longest_step = 20;
  }
  return scenario;
}

World::World(uint64_t seed, bool trace, Tally& branches)
    : scheduler(seed, trace),
      scenario(Scenario::Draw(seed, scheduler)),
      tally(branches),
      checkers(scenario.shards),
      disk(scenario.shards),
      memory(scenario.launchers + 1, disk) {
  scheduler.Trace(scenario.replicas, " replicas of ", scenario.shards, " shards, min ",
                  scenario.min_replicas, ", max ", scenario.max_replicas, ", timeout ",
                  scenario.timeout, " ms, join timeout ",
                  absl::FormatDuration(scenario.settings.join_timeout));
}

World::~World() = default;

void World::Publish(int shard, const Version& version, const Model& model) {
  disk[shard].insert_or_assign(version, model);
  checkers[shard].OnVersion(version, model);
  checkers[0].OnSaved(SavedStep());
}

Step World::SavedStep() const {
  Step furthest;
  for (const auto& file : disk[0]) {
    const auto has_it = [&](const auto& files) { return files.contains(file.first); };
    if (std::ranges::all_of(disk, has_it)) furthest = file.first.step;
  }
  return furthest;
}

}  // namespace stayline::simulation
