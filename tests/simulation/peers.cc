#include "tests/simulation/peers.h"

#include <algorithm>

#include "base/suspects.h"
#include "stayline/errors.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {

void Peers::Connect(const protocol::QuorumSlot& slot) {
  slot_ = slot;
  PostToAll([](Inbox& inbox) { inbox.connected = true; });
}

void Peers::CloseGroup() {
  PostToAll([](Inbox& inbox) { inbox.group_closed = true; });
}

void Peers::Close() {
  if (slot_.quorum == nullptr || From(slot_.self()).votes_closed) return;
  PostToAll([](Inbox& inbox) { inbox.group_closed = inbox.votes_closed = true; });
  for (const protocol::Member& member : quorum().members) {
    From(member).group_closed = From(member).votes_closed = From(member).cut = true;
  }
}

absl::Status Peers::interruption() const { return replica_.interruption(quorum().id); }

void Peers::Post(const protocol::Member& to, const Packet& packet) {
  Scheduler& scheduler = world_.scheduler;
  Inbox& link = From(to);
  if (IndexOf(to) == replica_.index()) return packet(link);
  if (link.cut) return;
  if (scheduler.now() < world_.cut_until[{replica_.index(), IndexOf(to)}]) {
    link.cut = true;
    const absl::Status down = WithSuspects({kPeerLost, "a link is down"}, Suspicion::kUnreachable,
                                           {*protocol::RankIn(quorum(), to.name)});
    scheduler.After(kLinkTimeout, [this, id = quorum().id, down] {
      replica_.Do([this, id, down] { replica_.Interrupt(id, down); });
    });
    return;
  }
  link.free_at = std::max(link.free_at, scheduler.now() + world_.Hop(replica_.index()));
  Replica* peer = world_.replicas[IndexOf(to)];
  const std::pair from(quorum().id, replica_.index());
  scheduler.At(link.free_at, [peer, shard = shard_, from, packet] {
    peer->Do([=] { packet(peer->shard(shard).peers().inboxes_[from]); });
  });
}

void Peers::PostToAll(const Packet& packet) {
  for (const protocol::Member& member : quorum().members) Post(member, packet);
}

std::optional<absl::Status> Peers::Await(const std::function<bool(const Inbox&)>& what,
                                         bool Inbox::* closed, Millis deadline) {
  std::vector<Rank> late;
  bool lost = false;
  for (int rank = 0; rank < std::ssize(quorum().members); ++rank) {
    const Inbox& inbox = From(quorum().members[rank]);
    if (what(inbox)) continue;
    late.emplace_back(rank);
    lost |= inbox.*closed;
  }
  if (late.empty()) return absl::OkStatus();
  if (!interruption().ok()) return interruption();
  if (lost) return absl::Status(kPeerLost, "a peer has closed its connection");
  if (world_.scheduler.now() < deadline) return std::nullopt;
  return WithSuspects({kDeadline, "a peer is late"}, Suspicion::kLate, late);
}

}  // namespace stayline::simulation
