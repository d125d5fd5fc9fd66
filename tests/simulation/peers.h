// A simulated shard's connections to the shards of its number in the other members, with packets in
// place of collectives.

#ifndef STAYLINE_TESTS_SIMULATION_PEERS_H_
#define STAYLINE_TESTS_SIMULATION_PEERS_H_

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "protocol/member_rules.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

class Peers {
 public:
  // What has come from one peer in one quorum.
  struct Inbox {
    bool connected = false;
    std::vector<Gradient> gradients;  // By round.
    std::vector<protocol::Ballot> ballots;
    std::optional<Survivors> note;  // Of that peer alone, before a share is made up.
    bool group_closed = false;
    bool votes_closed = false;
    // The way back.
    Millis free_at = 0;
    bool cut = false;
  };
  using Packet = std::function<void(Inbox&)>;

  Peers(World& world, Replica& replica, int shard)
      : world_(world), replica_(replica), shard_(shard) {}

  void Connect(const protocol::QuorumSlot& slot);
  // That of the step's operations, or all. The peers see it.
  void CloseGroup();
  void Close();

  // These are about the latest quorum, also once it has been closed.
  bool IsIn(QuorumId id) const { return slot_.quorum != nullptr && quorum().id == id; }
  const protocol::QuorumSlot& slot() const { return slot_; }
  const protocol::Quorum& quorum() const { return *slot_.quorum; }
  absl::Status interruption() const;

  void Post(const protocol::Member& to, const Packet& packet);
  void PostToAll(const Packet& packet);
  Inbox& From(const protocol::Member& member) { return inboxes_[{quorum().id, IndexOf(member)}]; }
  // OK once all members have done `what`; an error once there is no hope of that; else nothing.
  std::optional<absl::Status> Await(const std::function<bool(const Inbox&)>& what,
                                    bool Inbox::* closed, Millis deadline);

 private:
  World& world_;
  Replica& replica_;
  const int shard_;
  protocol::QuorumSlot slot_;
  std::map<std::pair<QuorumId, int>, Inbox> inboxes_;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_PEERS_H_
