// A simulated shard. Like the Manager's Executor it only carries out the machine's actions, here on
// simulated peers and disks. Between calls it runs its Program.

#ifndef STAYLINE_TESTS_SIMULATION_SHARD_H_
#define STAYLINE_TESTS_SIMULATION_SHARD_H_

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "protocol/actions.h"
#include "tests/simulation/peers.h"
#include "tests/simulation/program.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

class Shard {
 public:
  Shard(World& world, Replica& replica, int index, uint64_t weights);

  // Does the next thing that can be done now, and returns whether there was one.
  bool Advance();
  void Enqueue(protocol::Action action) { actions_.push_back(std::move(action)); }
  // Only the training thread stops.
  void Hang(Millis span) { hung_until_ = world_.scheduler.now() + span; }
  void StopServing() { serving_.reset(); }

  Peers& peers() { return peers_; }
  Model& model() { return model_; }
  const Program& program() const { return program_; }
  // A training thread that hangs is not in a call, whatever it was about to do.
  bool program_waits() const { return world_.scheduler.now() >= hung_until_ && program_.waits(); }
  // The damage that the state had when it was last updated, loaded or hashed.
  uint64_t damage_to_find() const { return damage_to_find_; }

 private:
  // Gives the action's result once it has one.
  using Poll = std::function<std::optional<protocol::Report>()>;

  struct Snapshot {
    protocol::action::BeginSnapshot action;
    Model model;
  };
  struct Write {
    Snapshot of;
    protocol::result::Write result = {};
    Millis moved_at = 0;
    bool publishes = false;
  };

  // Takes a write to its next stage after `span`, unless it or the replica has ended by then.
  void AdvanceWrite(Millis span);
  void OnWriteStage(Write& write);
  // Has `status`, once that gives one, be the result of an action in the quorum.
  void AwaitInQuorum(std::function<std::optional<absl::Status>()> status);
  void After(Millis span, Poll poll);
  // One half of the state, from the live state of any holder; so one that has moved on would show.
  std::optional<absl::Status> ReadFromSource(bool weights);
  std::optional<absl::Status> Pull();

  void Take(const protocol::action::Return& action);
  void Take(const protocol::action::Connect& action);
  void Take(const protocol::action::Serve& action);
  void Take(const protocol::action::EndHealing& action);
  void Take(const protocol::action::BreakOff& action);
  void Take(const protocol::action::BeginFinish& action);
  void Take(const protocol::action::Disconnect& action);
  void Take(const protocol::action::HashState& action);
  void Take(const protocol::action::OpenPeers& action);
  void Take(const protocol::action::OpenCheckpoint& action);
  void Take(const protocol::action::Restore& action);
  void Take(const protocol::action::BeginSnapshot& action);
  void Take(const protocol::action::AwaitSnapshot& action);
  void Take(const protocol::action::KeepSnapshot& action);
  void Take(const protocol::action::Release& action);
  void Take(const protocol::action::AwaitWrite& action);
  void Take(const protocol::action::EndWrite& action);
  void Take(const protocol::action::PublishDraft& action);
  void Take(const protocol::action::RemoveBefore& action);
  void Take(const protocol::action::ExchangeBallots& action);
  void Take(const protocol::action::ListCheckpoints& action);
  void Take(const protocol::action::DescribeSamples& action);
  // The rest do nothing here, and succeed.
  template <typename Kind>
  void Take(const Kind& /*action*/) {
    if constexpr (protocol::HasResult<Kind>) After(0, [] { return typename Kind::Result(); });
  }

  World& world_;
  Replica& replica_;
  const int index_;
  Model model_;
  Peers peers_;
  Program program_;
  uint64_t damage_to_find_ = 0;

  std::deque<protocol::Action> actions_;
  Poll poll_;
  bool for_all_shards_ = true;  // The action that `poll_` is of.
  Millis busy_until_ = 0;
  Millis hung_until_ = 0;
  Millis deadline_ = 0;

  int votes_ = 0;  // In the latest quorum.
  std::optional<QuorumId> serving_;
  bool serves_on_ = false;         // After a BreakOff.
  std::optional<Model> incoming_;  // Once all of it has come.
  std::optional<Model> first_half_;
  std::optional<Snapshot> snapshot_;
  std::shared_ptr<Write> write_;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_SHARD_H_
