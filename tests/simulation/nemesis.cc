#include "tests/simulation/nemesis.h"

#include <algorithm>

#include "tests/simulation/lighthouse.h"
#include "tests/simulation/replica.h"
#include "tests/simulation/standby.h"

namespace stayline::simulation {

Nemesis::Nemesis(World& world) : world_(world), scheduler_(world.scheduler) {
  // Each seed has only some kinds of fault, for a kind that is always on hides the others' effects.
  for (const Fault fault :
       {&Nemesis::Crash, &Nemesis::Freeze, &Nemesis::Hang, &Nemesis::FlipBit, &Nemesis::Drain,
        &Nemesis::HoldJoinersOff, &Nemesis::ResetPeers, &Nemesis::CutPeer, &Nemesis::DelayStream,
        &Nemesis::BreakStream, &Nemesis::PauseLighthouse, &Nemesis::RestartLighthouse,
        world.scenario.listed > 0 ? &Nemesis::CutLighthouses : &Nemesis::SecondLighthouse,
        &Nemesis::CrashAll}) {
    if (scheduler_.Chance(40)) faults_.push_back(fault);
  }
  const auto odds = [this](int most) {
    return scheduler_.Chance(30) ? scheduler_.Between(1, most) : 0;
  };
  world.odds = {odds(25), odds(30), odds(20), odds(50), odds(30),
                odds(5),  odds(30), odds(60), odds(20), odds(20)};
  longest_gap_ = scheduler_.Between(100, 1500);

  world.homes.assign(world.scenario.replicas, &world.past_lighthouses.emplace_back(world));
  for (int i = 0; i < world.scenario.listed; ++i) {
    world.listed.push_back(i == 0 ? world.homes[0] : &world.past_lighthouses.emplace_back(world));
  }
  for (int i = 0; i < world.scenario.replicas; ++i) {
    world.replicas.push_back(&world.past_replicas.emplace_back(world, i));
  }
  Strike();
  Supervise();
}

void Nemesis::Relent() {
  scheduler_.Trace("the faults stop");
  relented_ = true;
  world_.Lasting(0);
  world_.odds = {};
  for (Lighthouse*& lighthouse : world_.listed) {
    if (!lighthouse->alive()) lighthouse = &world_.past_lighthouses.emplace_back(world_);
  }
  const bool has_lists = !world_.listed.empty();
  Lighthouse* home = world_.homes[0];
  if (!has_lists && !home->alive()) home = &world_.past_lighthouses.emplace_back(world_);
  for (Replica* replica : world_.replicas) {
    replica->Request(protocol::Request::Kind::kAllowJoiners);
    if (!has_lists) MoveTo(*home, *replica);
  }
  if (has_lists) return;
  for (Lighthouse& other : world_.past_lighthouses) {
    if (&other != home) other.Crash();
  }
}

void Nemesis::Strike() {
  scheduler_.After(scheduler_.Between(0, longest_gap_), [this] {
    if (relented_ || faults_.empty()) return;
    Replica& victim = *world_.replicas[scheduler_.Nonce() % world_.replicas.size()];
    if (victim.alive()) (this->*faults_[scheduler_.Nonce() % faults_.size()])(victim);
    Strike();
  });
}

void Nemesis::Supervise() {
  for (Replica*& replica : world_.replicas) {
    if (replica->alive() || !scheduler_.Chance(relented_ ? 100 : 30)) continue;
    replica = &world_.past_replicas.emplace_back(world_, replica->index(), replica->last_step());
  }
  scheduler_.After(kBeat, [this] { Supervise(); });
}

// Often near the heartbeat timeout, where the races are.
Millis Nemesis::Span() {
  return world_.Lasting(
      scheduler_.Between(1, scheduler_.Chance(70) ? 2 * kHeartbeatTimeout : 3000));
}

Shard& Nemesis::AnyShardOf(Replica& replica) {
  return replica.shard(scheduler_.Between(0, world_.scenario.shards - 1));
}

// Mostly the one in use.
Lighthouse& Nemesis::AnyLighthouseOf(const Replica& replica) {
  if (world_.listed.empty() || scheduler_.Chance(60)) return *world_.homes[replica.index()];
  return *world_.listed[scheduler_.Nonce() % world_.listed.size()];
}

void Nemesis::MoveTo(Lighthouse& home, Replica& replica) {
  world_.homes[replica.index()] = &home;
  Stream* stream = replica.stream();
  if (stream != nullptr && &stream->lighthouse != &home) stream->lighthouse.Break(*stream, 0, 0);
}

void Nemesis::Crash(Replica& victim) {
  scheduler_.Trace("fault: ", victim.name().text, " crashes");
  if (world_.scenario.shards > 1 && scheduler_.Chance(50)) return victim.LoseShard();
  victim.Crash(scheduler_.Chance(30));
}

void Nemesis::CrashAll(Replica& /*victim*/) {
  if (!scheduler_.Chance(20)) return;
  for (Replica* replica : world_.replicas) Crash(*replica);
}

void Nemesis::Freeze(Replica& victim) {
  scheduler_.Trace("fault: ", victim.name().text, " freezes");
  victim.Freeze(Span());
}

void Nemesis::Hang(Replica& victim) {
  scheduler_.Trace("fault: the training thread of ", victim.name().text, " hangs");
  AnyShardOf(victim).Hang(Span());
}

void Nemesis::FlipBit(Replica& victim) {
  scheduler_.Trace("fault: a bit flips in ", victim.name().text);
  AnyShardOf(victim).model().damage = scheduler_.Nonce() | 1;
}

void Nemesis::Drain(Replica& victim) { world_.homes[victim.index()]->Drain(victim.name()); }

void Nemesis::HoldJoinersOff(Replica& victim) {
  using enum protocol::Request::Kind;
  victim.Request(scheduler_.Chance(70) ? kShrinkOnly : kAllowJoiners);
}

void Nemesis::ResetPeers(Replica& victim) {
  scheduler_.Trace("fault: the connections of ", victim.name().text, " are reset");
  victim.ResetConnections();
}

void Nemesis::CutPeer(Replica& victim) {
  const Millis until = scheduler_.now() + Span();
  for (const Replica* peer : world_.replicas) {
    if (!scheduler_.Chance(50)) continue;
    scheduler_.Trace("fault: nothing gets from ", victim.name().text, " to ", peer->name().text);
    world_.cut_until[{victim.index(), peer->index()}] = until;
  }
}

void Nemesis::DelayStream(Replica& victim) {
  Stream* stream = victim.stream();
  if (stream == nullptr) return;
  scheduler_.Trace("fault: one way of the stream of ", victim.name().text, " is held up");
  Millis& free_at = scheduler_.Chance(50) ? stream->up_free_at : stream->down_free_at;
  free_at = std::max(free_at, scheduler_.now() + Span());
}

void Nemesis::BreakStream(Replica& victim) {
  Stream* stream = victim.stream();
  if (stream == nullptr) return;
  scheduler_.Trace("fault: the stream of ", victim.name().text, " breaks");
  const Millis lighthouse_delay = scheduler_.Chance(50) ? Span() : 0;
  stream->lighthouse.Break(*stream, lighthouse_delay, scheduler_.Chance(50) ? Span() : 0);
}

void Nemesis::PauseLighthouse(Replica& victim) {
  scheduler_.Trace("fault: a lighthouse is paused");
  Lighthouse& lighthouse = AnyLighthouseOf(victim);
  lighthouse.Pause(Span());
}

void Nemesis::RestartLighthouse(Replica& victim) {
  scheduler_.Trace("fault: a lighthouse crashes");
  Lighthouse* old = &AnyLighthouseOf(victim);
  old->Crash();
  scheduler_.After(Span(), [this, old] {
    std::vector<Lighthouse*>& places = world_.listed.empty() ? world_.homes : world_.listed;
    if (relented_ || std::ranges::count(places, old) == 0) return;
    std::ranges::replace(places, old, &world_.past_lighthouses.emplace_back(world_));
  });
}

void Nemesis::CutLighthouses(Replica& /*victim*/) {
  scheduler_.Trace("fault: a partition");
  Partition(world_, Span());
}

void Nemesis::SecondLighthouse(Replica& victim) {
  scheduler_.Trace("fault: ", victim.name().text, " and perhaps others find another lighthouse");
  Lighthouse* other = world_.homes[scheduler_.Nonce() % world_.homes.size()];
  if (other == world_.homes[victim.index()]) other = &world_.past_lighthouses.emplace_back(world_);
  for (Replica* replica : world_.replicas) {
    if (replica == &victim || scheduler_.Chance(30)) MoveTo(*other, *replica);
  }
  for (Lighthouse& lighthouse : world_.past_lighthouses) {
    if (std::ranges::count(world_.homes, &lighthouse) == 0) lighthouse.Crash();
  }
}

}  // namespace stayline::simulation
