#include "lighthouse/quorum/shard_rendezvous.h"

#include <vector>

#include "base/status.h"
#include "base/text.h"

namespace stayline::lighthouse {

absl::Status ShardRendezvous::OnHello(SessionId session, const protocol::Hello& hello,
                                      Effects& effects) {
  if (places_.size() >= kMaxWaiting) {
    return Error(kExhausted, "the lighthouse is at its limit of ", kMaxWaiting, " waiting shards");
  }
  const Key key = {hello.job, hello.replica};
  Pending& rendezvous = rendezvous_.try_emplace(key, Pending{hello.shard_count}).first->second;
  if (rendezvous.shard_count != hello.shard_count) {
    return Error(kRanksDisagree, "this shard says that ", hello.replica.text, " has ",
                 hello.shard_count, " shards, and another that it has ", rendezvous.shard_count);
  }
  // The earlier one may be of an incarnation that has ended without a word; or of this very one,
  // under another name of this lighthouse.
  if (const auto earlier = rendezvous.shards.extract(hello.shard)) {
    const auto [to, incarnation] = earlier.mapped();
    places_.erase(to);
    effects.closures.push_back(to);
    if (incarnation != hello.incarnation) {
      const absl::Status taken =
          Error(kNameTaken, "another process has come as shard ", hello.shard, " of ",
                hello.replica.text, "; give each replica its own STAYLINE_REPLICA");
      effects.deliveries.push_back({to, protocol::Refused{taken}});
    }
  }
  rendezvous.shards[hello.shard] = {session, hello.incarnation};
  rendezvous.explained = false;
  if (hello.shard == 0) rendezvous.handle = *hello.rendezvous;
  places_[session] = {key, hello.shard};

  if (std::ssize(rendezvous.shards) < rendezvous.shard_count) return absl::OkStatus();
  for (const auto& [shard, to] : rendezvous.shards) {
    effects.SendLast(to.session, protocol::ShardsMet{rendezvous.handle});
    places_.erase(to.session);
  }
  rendezvous_.erase(key);
  return absl::OkStatus();
}

void ShardRendezvous::OnDisconnect(SessionId session) {
  const auto place = places_.extract(session);
  if (place.empty()) return;
  const auto& [key, shard] = place.mapped();
  Pending& rendezvous = rendezvous_.at(key);
  rendezvous.shards.erase(shard);
  rendezvous.explained = false;
  if (rendezvous.shards.empty()) rendezvous_.erase(key);
}

void ShardRendezvous::OnTick(Effects& effects) {
  for (auto& [key, rendezvous] : rendezvous_) {
    if (std::exchange(rendezvous.explained, true)) continue;
    std::vector<std::string> missing;
    for (int shard = 0; shard < rendezvous.shard_count; ++shard) {
      if (!rendezvous.shards.contains(shard)) missing.push_back(absl::StrCat(shard));
    }
    const protocol::Waiting waiting = {absl::StrCat("waiting for shard",
                                                    missing.size() > 1 ? "s " : " ",
                                                    JoinNames(missing), " of ", key.second.text)};
    for (const auto& [shard, to] : rendezvous.shards) {
      effects.deliveries.push_back({to.session, waiting});
    }
  }
}

}  // namespace stayline::lighthouse
