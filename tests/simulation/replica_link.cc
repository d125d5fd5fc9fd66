// A replica's process: its life, its stream to the lighthouse, and its connections to its peers.

#include <algorithm>
#include <utility>

#include "tests/simulation/replica.h"

namespace stayline::simulation {
namespace {

constexpr int kMaxVetoes = 3;

protocol::Hello IdentityOf(World& world, const ReplicaName& name,
                           std::optional<protocol::LastStep> predecessor) {
  const Scenario& scenario = world.scenario;
  const uint64_t nonce = scenario.init_sync ? world.scheduler.Nonce() : 0;
  return {.job = "job",
          .replica = name,
          .incarnation = world.scheduler.Nonce(),
          .min_replicas = scenario.min_replicas,
          .standing = {.version = Version{.committed_by = {.nonce = nonce}}},
          .max_replicas = scenario.max_replicas,
          .keeps_checkpoints = scenario.checkpoints,
          .auto_saves = scenario.checkpoints,
          .predecessor = predecessor};
}

int IndexOf(const protocol::Member& member) { return member.name.text[0] - 'a'; }

}  // namespace

Replica::Replica(World& world, int index, std::optional<protocol::LastStep> predecessor)
    : world_(world),
      scheduler_(world.scheduler),
      index_(index),
      name_{{static_cast<char>('a' + index)}},
      rules_(IdentityOf(world, name_, predecessor), kMaxVetoes),
      model_{rules_.version()->committed_by.nonce, SampleAssigner(world.scenario.sampler)} {
  scheduler_.Trace(name_.text, " starts");
  world.checker.OnVersion(*rules_.version(), model_);
  world.checker.OnHeld(this, Step());
  if (index == 0) world.first_weights.insert(model_.weights);
  if (index > 0 && world.scenario.await_first) rules_.AwaitFirstReplica();
  rules_.SetKeepSteps(world.scenario.keep_steps);
  rules_.SetAssignsSamples();
  rules_.Describe({}, {protocol::Handles()});
  Enter(Phase::kBetween, scheduler_.Between(0, 200));
  Beat();
}

// Runs `event` on one of the process's threads, and then lets the training thread react.
void Replica::Do(std::function<void()> event) {
  backlog_.push_back(std::move(event));
  if (scheduler_.now() < frozen_until_) return;
  for (const auto& next : std::exchange(backlog_, {})) {
    if (alive()) next();
  }
  Run();
}

void Replica::Beat() {
  if (!alive()) return;
  scheduler_.After(kBeat, [this] { Beat(); });
  if (scheduler_.now() < frozen_until_) return;
  Do([this] {
    if (stream_ != nullptr) return Tell(rules_.MakeHeartbeat());
    if (!world_.homes[index_]->alive() || !rules_.dismissal().ok()) return;
    stream_ = &world_.homes[index_]->Accept(*this);
    for (const protocol::Upward& message : rules_.OnConnected()) Tell(message);
  });
}

void Replica::Tell(const protocol::Upward& message) {
  if (stream_ == nullptr) return;
  stream_->lighthouse.Send(*stream_, message);
  if (!std::holds_alternative<protocol::Ready>(message) ||
      !scheduler_.Chance(world_.odds.late_ready)) {
    return;
  }
  scheduler_.After(world_.Lasting(scheduler_.Between(50, 1500)), [this, message] {
    if (!alive() || stream_ == nullptr) return;
    world_.Reach("a copy of an old ready arrives");
    stream_->lighthouse.Send(*stream_, message, true);
  });
}

void Replica::OnMessage(Stream& stream, const protocol::Downward& message) {
  Do([this, &stream, message] {
    if (stream_ != &stream) return;
    heard_at_ = scheduler_.now();
    for (const protocol::Upward& reply : rules_.OnMessage(message)) {
      if (std::holds_alternative<protocol::Ready>(reply)) world_.Reach("an offer is turned down");
      Tell(reply);
    }
    if (rules_.leaving() && !rules_.slot().has_value() && !rules_.must_save()) Depart(false);
  });
}

void Replica::OnDisconnected(Stream& stream) {
  Do([this, &stream] {
    if (stream_ != &stream) return;
    stream_ = nullptr;
    rules_.OnDisconnected();
  });
}

void Replica::Crash(bool vanish) {
  if (!alive()) return;
  // The neighbours of a large process hear of its death before the lighthouse does.
  const bool large = !vanish && rules_.slot().has_value() && scheduler_.Chance(30);
  if (large) PostToAll([](Inbox& inbox) { inbox.dead = true; });
  if (!vanish) ResetConnections();
  if (stream_ != nullptr) {
    const Millis closing = world_.Hop(index_) + (large ? kHeartbeatTimeout / 2 : 0);
    stream_->lighthouse.Break(*stream_, vanish ? 10 * kHeartbeatTimeout : closing, 0);
  }
  phase_ = Phase::kEnded;
  serving_.reset();
}

void Replica::Freeze(Millis span) {
  frozen_until_ = scheduler_.now() + span;
  scheduler_.At(frozen_until_, [this] { Do([] {}); });
}

void Replica::Hang(Millis span) { hung_until_ = scheduler_.now() + span; }

void Replica::ResetConnections() {
  if (!rules_.slot().has_value()) return;
  PostToAll([](Inbox& inbox) { inbox.group_closed = inbox.votes_closed = true; });
  for (const protocol::Member& member : quorum().members) {
    From(member).group_closed = From(member).votes_closed = From(member).cut = true;
  }
}

Replica::Inbox& Replica::From(const protocol::Member& member) {
  return inboxes_[{quorum().id, IndexOf(member)}];
}

void Replica::Post(const protocol::Member& to, const std::function<void(Inbox&)>& packet) {
  Inbox& link = From(to);
  if (IndexOf(to) == index_) return packet(link);
  if (link.cut) return;
  const std::pair key(quorum().id, IndexOf(to));
  if (scheduler_.now() < world_.cut_until[{index_, IndexOf(to)}]) {
    link.cut = true;
    scheduler_.After(kLinkTimeout,
                     [this, key] { Do([this, key] { inboxes_[key].unreachable = true; }); });
    return;
  }
  link.free_at = std::max(link.free_at, scheduler_.now() + world_.Hop(index_));
  Replica* peer = world_.replicas[IndexOf(to)];
  scheduler_.At(link.free_at, [peer, from = std::pair(key.first, index_), packet] {
    peer->Do([peer, from, packet] { packet(peer->inboxes_[from]); });
  });
}

void Replica::PostToAll(const std::function<void(Inbox&)>& packet) {
  for (const protocol::Member& member : quorum().members) Post(member, packet);
}

}  // namespace stayline::simulation
