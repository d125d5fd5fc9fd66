#include "tests/simulation/lighthouse.h"

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/match.h"

#include "base/overloaded.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {
namespace {

// The lighthouse's rare branches show in its log.
constexpr std::array<std::pair<const char*, const char*>, 23> kLoggedBranches = {{
    {"took over quorum", "a lighthouse takes over a quorum"},
    {"did not reconnect", "a member never reaches the new lighthouse"},
    {"to use the same lighthouse", "a quorum waits for a replica at another lighthouse"},
    {"uses another lighthouse", "a lighthouse lets go of a replica that has moved"},
    {" is gone", "a standby does not wait for a member that is not present"},
    {"is in a newer quorum", "two quorums meet"},
    {"going back from", "the job goes back"},
    {"waiting for the newer state", "a quorum waits for a longer history"},
    {"within the join timeout", "the join timeout runs out"},
    {"is left out: it lives", "a hung member is left out"},
    {"has kept the others waiting for", "a late member is left out"},
    {"is told to end", "a replica that stays late is ended"},
    {"waiting for the leader", "a validation waits for a late leader"},
    {"standby: it is a spare", "a spare waits"},
    {"set shrink_only", "a joiner is held off"},
    {"cannot reach", "a broken link leaves one out"},
    {"tries doing without it", "a member is left out on suspicion"},
    {"is connected twice", "a restart meets its predecessor"},
    {"has died, as", "a neighbour reports a death"},
    {"its step: the step is over on", "a step is over on one member, and so on all"},
    {"its step: the others have regrouped", "an evicted replica asks to keep its step"},
    {"its step: fewer than", "too few are left to keep a step"},
    {"cannot finish its heal", "a half healed replica has to look for a checkpoint"},
}};

void NoteStep(Stream& stream, const protocol::Upward& message) {
  const auto note = [&](const std::optional<Version>& version) {
    stream.step_heard = version.has_value() ? version->step.value() : -1;
  };
  std::visit(
      Overloaded{[&](const protocol::Hello& hello) { note(hello.standing.version); },
                 [&](const protocol::Heartbeat& beat) { note(beat.version); },
                 [&](const protocol::Ready& ready) { note(ready.version); }, [](const auto&) {}},
      message);
}

}  // namespace

Lighthouse::Lighthouse(World& world)
    : world_(world),
      rules_(
          world.scenario.settings, [&world] { return world.scheduler.Nonce(); },
          world.scheduler.time()) {
  for (const auto& [phrase, branch] : kLoggedBranches) world.tally.try_emplace(branch);
  Tick();
}

Stream& Lighthouse::Accept(Replica& replica) {
  const lighthouse::SessionId session(streams_.size());
  Stream& stream = *streams_.emplace_back(new Stream{*this, replica, session});
  Handle(world_.scheduler.now(), [this, session] {
    rules_.OnConnect(session, world_.scheduler.time());
    return lighthouse::Effects();
  });
  return stream;
}

void Lighthouse::Send(Stream& stream, protocol::Upward message, bool stale) {
  stream.up_free_at =
      std::max(stream.up_free_at, OpenAt(stream, Way::kUp) + world_.Hop(stream.replica.index()));
  Handle(stream.up_free_at, [this, &stream, stale, message = std::move(message)] {
    if (stream.broken) return lighthouse::Effects();
    if (!stale && !stream.closed) NoteStep(stream, message);
    return rules_.OnMessage(stream.session, message, world_.scheduler.time());
  });
}

void Lighthouse::Break(Stream& stream, Millis lighthouse_delay, Millis replica_delay) {
  stream.broken = true;
  world_.scheduler.At(OpenAt(stream, Way::kDown) + replica_delay,
                      [&stream] { stream.replica.OnDisconnected(stream); });
  Handle(OpenAt(stream, Way::kUp) + lighthouse_delay, [this, &stream] {
    stream.closed = true;
    return rules_.OnDisconnect(stream.session, world_.scheduler.time());
  });
}

void Lighthouse::Drain(const ReplicaName& replica) {
  Handle(world_.scheduler.now(), [this, replica] {
    return rules_.OnDismiss({.job = "job", .replicas = {replica}}, world_.scheduler.time()).effects;
  });
}

void Lighthouse::Crash() {
  alive_ = false;
  for (const std::unique_ptr<Stream>& stream : streams_) {
    if (!stream->broken) Break(*stream, 0, world_.Hop(stream->replica.index()));
  }
}

void Lighthouse::Cut(int replica, Way way, Millis span) {
  Millis& until = cut_until_[{replica, way}];
  until = std::max(until, world_.scheduler.now() + span);
}

Millis Lighthouse::OpenAt(const Stream& stream, Way way) {
  const auto cut = cut_until_.find({stream.replica.index(), way});
  return std::max(world_.scheduler.now(), cut == cut_until_.end() ? 0 : cut->second);
}

void Lighthouse::Handle(Millis when, std::function<lighthouse::Effects()> event) {
  world_.scheduler.At(when, [this, event = std::move(event)]() mutable {
    if (!alive_) return;
    backlog_.push_back(std::move(event));
    for (; world_.scheduler.now() >= paused_until_ && !backlog_.empty(); backlog_.pop_front()) {
      Apply(backlog_.front()());
    }
  });
}

void Lighthouse::Tick() {
  if (!alive_) return;
  if (world_.scheduler.now() >= paused_until_) {
    Handle(world_.scheduler.now(), [this] { return rules_.OnTick(world_.scheduler.time()); });
  }
  world_.scheduler.After(kBeat, [this] { Tick(); });
}

void Lighthouse::Apply(lighthouse::Effects effects) {
  for (const std::string& line : effects.log) {
    world_.scheduler.Trace("lighthouse: ", line);
    for (const auto& [phrase, branch] : kLoggedBranches) {
      if (absl::StrContains(line, phrase)) world_.Reach(branch);
    }
  }
  for (const lighthouse::SessionId session : effects.closures) streams_[session]->closed = true;
  CheckOffers(effects);
  for (auto& [to, message] : effects.deliveries) {
    Stream& stream = *streams_[to];
    Deliver(stream, [&stream, message = std::move(message)] {
      if (!stream.broken) stream.replica.OnMessage(stream, message);
    });
  }
  for (const lighthouse::SessionId session : effects.closures) {
    Stream& stream = *streams_[session];
    Deliver(stream, [&stream] { stream.replica.OnDisconnected(stream); });
  }
}

// G1 and G3 must hold whatever the lighthouse does, so now and then it gets a quorum wrong.
void Lighthouse::CheckOffers(lighthouse::Effects& effects) {
  std::shared_ptr<protocol::Quorum> sent;
  for (auto& [to, message] : effects.deliveries) {
    auto* offer = std::get_if<protocol::Offer>(&message);
    if (offer == nullptr) continue;
    if (sent == nullptr) {
      // A restarted replica that waits for its name is not in the job yet.
      std::set<int> named;
      for (const std::unique_ptr<Stream>& stream : streams_) {
        if (stream->closed || stream->for_presence) continue;
        if (!named.insert(stream->replica.index()).second) continue;
        Checker::OnQuorum(*offer->quorum, stream->step_heard);
      }
      sent = std::make_shared<protocol::Quorum>(*offer->quorum);
      if (world_.scheduler.Chance(world_.odds.wrong_offer)) {
        for (protocol::Member& member : sent->members) member.holds = member.contributes = true;
      }
    }
    offer->quorum = sent;
  }
}

void Lighthouse::Deliver(Stream& stream, std::function<void()> event) {
  stream.down_free_at = std::max(stream.down_free_at,
                                 OpenAt(stream, Way::kDown) + world_.Hop(stream.replica.index()));
  world_.scheduler.At(stream.down_free_at, std::move(event));
}

}  // namespace stayline::simulation
