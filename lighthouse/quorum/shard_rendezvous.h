// Where the shards of a replica find each other, before that replica joins its job.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_SHARD_RENDEZVOUS_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_SHARD_RENDEZVOUS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/status/status.h"

#include "lighthouse/quorum/effects.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

class ShardRendezvous {
 public:
  static constexpr size_t kMaxWaiting = 65536;

  // `hello` is valid, and has `rendezvous`. The last shard to come completes it, and all are told.
  absl::Status OnHello(SessionId session, const protocol::Hello& hello, Effects& effects);
  void OnDisconnect(SessionId session);
  // Tells those that wait who is missing.
  void OnTick(Effects& effects);

 private:
  using Key = std::pair<std::string, ReplicaName>;  // With the job's name.

  struct Shard {
    SessionId session;
    uint64_t incarnation = 0;
  };

  struct Pending {
    int shard_count = 0;
    std::string handle;
    std::map<int, Shard> shards;
    bool explained = false;
  };

  std::map<Key, Pending> rendezvous_;
  std::map<SessionId, std::pair<Key, int>> places_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_SHARD_RENDEZVOUS_H_
