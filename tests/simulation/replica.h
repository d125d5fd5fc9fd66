// A simulated replica around the real rules. It goes through the same motions as the Manager and a
// training loop, with packets in place of collectives.

#ifndef STAYLINE_TESTS_SIMULATION_REPLICA_H_
#define STAYLINE_TESTS_SIMULATION_REPLICA_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "protocol/member_rules.h"
#include "tests/simulation/lighthouse.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

class Replica {
 public:
  Replica(World& world, int index, std::optional<protocol::LastStep> predecessor = {});

  int index() const { return index_; }
  const ReplicaName& name() const { return name_; }
  bool alive() const { return phase_ != Phase::kEnded; }
  Stream* stream() const { return stream_; }
  protocol::MemberRules& rules() { return rules_; }
  int64_t commits() const { return commits_; }
  const std::optional<protocol::LastStep>& last_step() const { return last_step_; }
  uint64_t damage() const { return model_.damage; }

  // The process and its link, in replica_link.cc.
  void OnMessage(Stream& stream, const protocol::Downward& message);
  void OnDisconnected(Stream& stream);
  // A machine that vanishes closes no connection.
  void Crash(bool vanish);
  void Freeze(Millis span);
  // Only the training thread stops.
  void Hang(Millis span);
  void ResetConnections();
  void FlipBit() { model_.damage = scheduler_.Nonce() | 1; }

 private:
  enum class Phase : uint8_t {
    kBetween,
    kAsking,
    kConnecting,
    kHealing,
    kComputing,
    kReducing,
    kVoting,
    kHandingOver,
    kSaving,
    kEnded
  };

  // What has come from one peer in one quorum.
  struct Inbox {
    bool connected = false;
    std::vector<Gradient> gradients;  // By round.
    std::vector<protocol::Ballot> ballots;
    bool group_closed = false;
    bool votes_closed = false;
    bool unreachable = false;
    bool dead = false;
    // The way back.
    Millis free_at = 0;
    bool cut = false;
  };

  // In replica_link.cc.
  void Do(std::function<void()> event);
  void Beat();
  void Tell(const protocol::Upward& message);
  void Post(const protocol::Member& to, const std::function<void(Inbox&)>& packet);
  void PostToAll(const std::function<void(Inbox&)>& packet);
  Inbox& From(const protocol::Member& member);

  // The training thread, in replica.cc. A phase is called again until it enters another.
  void Run();
  void StartStep();
  void AwaitQuorum();
  void Connect();
  void Heal();
  void OpenStep();
  void Compute();
  void Reduce();
  void Vote();
  void GiveUpKeeping();
  bool MeetsBadSample(const Gradient& gradient) const;
  void CastBallot(protocol::Choice choice, protocol::AuditScope scope = {});
  protocol::GradientState SearchGradient();
  void OnFindings(const protocol::Verdict& verdict);
  void Apply(const StepOutcome& outcome);

  protocol::Intent NextIntent() const;
  void Enter(Phase phase, Millis busy = 0);
  // Whether all members have done `what`. If not, this gives the quorum up once there is no hope.
  bool Await(const std::function<bool(const Inbox&)>& what, bool Inbox::* closed);
  void EndTerm(const std::string& reason, std::optional<protocol::FailureReport> failure = {});

  // Ending, in replica_ending.cc.
  enum class Ending : uint8_t { kLeaves, kWaitsOn, kFinishes };
  void HandOver(Ending ending);
  void AwaitTurn();
  void Write();
  void End();
  void Save();
  void Depart(bool finished);

  const protocol::Quorum& quorum() const { return *rules_.slot()->quorum; }
  Round round() const { return {quorum().id, round_}; }

  World& world_;
  Scheduler& scheduler_;
  const int index_;
  const ReplicaName name_;
  protocol::MemberRules rules_;
  Model model_;
  int64_t commits_ = 0;
  std::optional<Step> validated_;
  std::optional<protocol::LastStep> last_step_;
  Ending ending_ = Ending::kLeaves;
  Millis heard_at_ = 0;
  bool in_doubt_ = false;  // An audit has found no majority.

  Stream* stream_ = nullptr;
  Millis frozen_until_ = 0;
  Millis hung_until_ = 0;
  std::vector<std::function<void()>> backlog_;
  std::map<std::pair<QuorumId, int>, Inbox> inboxes_;

  Phase phase_ = Phase::kBetween;
  Millis busy_until_ = 0;
  Millis deadline_ = 0;
  int failures_in_a_row_ = 0;

  protocol::Intent intent_;
  StepInfo step_;
  int round_ = 0;
  int ballots_ = 0;  // Counted in this quorum. A round with an audit has two.
  int64_t samples_ = 0;
  Millis computed_at_ = 0;
  std::optional<Gradient> gradient_;
  bool keeping_ = false;  // The step is open, and can go on in another quorum.
  std::optional<QuorumId> serving_;
  std::optional<Version> healing_from_;
  std::optional<Model> first_half_;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_REPLICA_H_
