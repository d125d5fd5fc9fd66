// A simulated training loop on one shard: it makes the calls that a program makes of its Manager,
// and between them computes and reduces a gradient.

#ifndef STAYLINE_TESTS_SIMULATION_PROGRAM_H_
#define STAYLINE_TESTS_SIMULATION_PROGRAM_H_

#include <cstdint>
#include <optional>

#include "protocol/actions.h"
#include "tests/simulation/peers.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

class Program {
 public:
  Program(World& world, Replica& replica, int shard, Model& model, Peers& peers)
      : world_(world), replica_(replica), shard_(shard), model_(model), peers_(peers) {}

  // Does the next thing that can be done now, and returns whether there was one.
  bool Advance();
  void OnReturn(const protocol::action::Return& answer);
  void OnQuorum() { round_ = 0; }

  bool ended() const { return phase_ == Phase::kEnded; }
  bool waits() const {
    return phase_ == Phase::kReducing || phase_ == Phase::kRegrouping ||
           (phase_ == Phase::kInCall && !in_background_);
  }
  // Whether the thread that keeps steps is at work, or has some to do.
  bool keeps_step() const;

 private:
  enum class Phase : uint8_t {
    kNew,
    kLoading,
    kBetween,
    kComputing,
    kReducing,
    kRegrouping,
    kInCall,
    kEnded
  };
  using Continuation = void (Program::*)(const protocol::action::Return&);

  void Call(protocol::Report call, Continuation then);
  void Enter(Phase phase, Millis busy = 0);
  protocol::Intent NextIntent() const;

  void OnOpened(const protocol::action::Return& answer);
  void OnReady(const protocol::action::Return& answer);
  void OnStarted(const protocol::action::Return& answer);
  void Compute();
  bool Reduce();
  void Take(const SampleShare& share);
  void BeginRegrouping();
  bool Regroup();
  void OnRegrouped(const protocol::action::Return& answer);
  void EndContributions(const absl::Status& failure);
  void OnSettled(const protocol::action::Return& answer);
  void Commit();
  protocol::GradientState SearchGradient();
  void OnCommitted(const protocol::action::Return& answer);
  void Apply(const StepOutcome& outcome);
  void OnFinished(const protocol::action::Return& answer);
  void OnError(const protocol::action::Return& answer);

  Checker& checker() const { return world_.checkers[shard_]; }
  Round round() const { return {peers_.quorum().id, round_}; }

  World& world_;
  Replica& replica_;
  const int shard_;
  Model& model_;
  Peers& peers_;
  std::optional<Step> validated_;
  int round_ = 0;  // The steps that have committed in the latest quorum.

  Phase phase_ = Phase::kNew;
  Millis busy_until_ = 0;
  Continuation then_ = nullptr;

  // The open step.
  StepInfo step_;
  Millis computed_at_ = 0;
  Gradient gradient_;
  protocol::call::Commit result_;
  bool keepable_ = false;
  bool moved_ = false;
  bool incomplete_ = false;
  bool partly_averaged_ = false;
  bool in_background_ = false;  // The call in progress.
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_PROGRAM_H_
