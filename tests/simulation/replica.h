// A simulated replica: the second driver of ReplicaMachine, beside the Manager. It has the
// process's life and its stream to the lighthouse, and passes reports and actions between the
// machine and the shards.

#ifndef STAYLINE_TESTS_SIMULATION_REPLICA_H_
#define STAYLINE_TESTS_SIMULATION_REPLICA_H_

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "protocol/replica_machine.h"
#include "tests/simulation/failover_link.h"
#include "tests/simulation/lighthouse.h"
#include "tests/simulation/shard.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

class Replica {
 public:
  Replica(World& world, int index, std::optional<protocol::LastStep> predecessor = {});

  int index() const { return index_; }
  const ReplicaName& name() const { return rules().name(); }
  bool alive() const { return alive_; }
  bool frozen() const { return scheduler_.now() < frozen_until_; }
  Stream* stream() const { return stream_; }
  const protocol::MemberRules& rules() const { return machine_.rules(); }
  const std::optional<protocol::LastStep>& last_step() const { return last_step_; }
  Shard& shard(int index) { return shards_[index]; }

  // Runs `event` on one of the process's threads, and then lets the others react.
  void Do(std::function<void()> event);
  void WakeAt(Millis when);

  // From the lighthouse.
  void OnMessage(Stream& stream, const protocol::Downward& message);
  void OnDisconnected(Stream& stream);

  // From the shards.
  void OnShardReport(int shard, protocol::Report report) { reports_[shard] = std::move(report); }
  void OnReport(protocol::Report report);
  void Interrupt(QuorumId quorum, const absl::Status& reason);
  absl::Status interruption(QuorumId quorum) const;
  // Whether the open step's samples go back to the sampler.
  bool hands_back() const { return hands_back_; }
  // For the checker.
  void OnBallot(const Round& vote);
  void OnBallots(const Round& vote, std::span<const protocol::Ballot> ballots);
  void NoteUnsaved() { excused_from_saving_ = true; }

  // Faults. A machine that vanishes closes no connection.
  void Crash(bool vanish);
  void LoseShard();
  void Freeze(Millis span);
  void ResetConnections();
  void Request(protocol::Request::Kind kind);

 private:
  Replica(World& world, int index, const protocol::ReplicaMachine::Options& options);

  void CheckDeparture();
  void Beat();
  void Connect();
  void FollowFailover();
  void CloseStreams(Millis delay);
  void Run();
  bool Advance();
  void Dispatch(const std::vector<protocol::Action>& actions);
  void Observe(const protocol::Action& action);
  void CheckRestoredState();
  void ApplyEffects();
  void Tell(const protocol::Upward& message);
  void End();

  World& world_;
  Scheduler& scheduler_;
  const int index_;
  protocol::ReplicaMachine machine_;
  std::deque<Shard> shards_;
  std::vector<std::optional<protocol::Report>> reports_;
  std::map<QuorumId, absl::Status> interruptions_;
  bool hands_back_ = false;

  bool alive_ = true;
  Stream* stream_ = nullptr;
  std::optional<FailoverLink> failover_;  // If it has a list of lighthouses.
  Millis frozen_until_ = 0;
  Millis timer_at_ = 0;
  std::vector<std::function<void()>> backlog_;

  std::optional<protocol::LastStep> last_step_;
  std::optional<Version> before_restoring_;
  Round last_vote_;
  bool others_stay_ = false;  // By that vote, after which this one leaves.
  bool snapshot_is_compared_ = false;
  bool loading_ = false;  // The next report ends a restoration.
  // A save has failed or gone aside, or an audit has found no majority, since the last good save.
  bool excused_from_saving_ = false;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_REPLICA_H_
