#ifndef STAYLINE_TESTS_SIMULATION_NEMESIS_H_
#define STAYLINE_TESTS_SIMULATION_NEMESIS_H_

#include <vector>

#include "tests/simulation/world.h"

namespace stayline::simulation {

// Starts the processes, restarts those that end, and injects the faults that the seed has picked.
class Nemesis {
 public:
  explicit Nemesis(World& world);

  // Injects no more, and leaves one lighthouse; with lists, a live one at each address.
  void Relent();

 private:
  using Fault = void (Nemesis::*)(Replica& victim);

  void Strike();
  void Supervise();
  Millis Span();
  Shard& AnyShardOf(Replica& replica);
  Lighthouse& AnyLighthouseOf(const Replica& replica);
  void MoveTo(Lighthouse& home, Replica& replica);

  void Crash(Replica& victim);
  void CrashAll(Replica& victim);
  void Freeze(Replica& victim);
  void Hang(Replica& victim);
  void FlipBit(Replica& victim);
  void Drain(Replica& victim);
  void HoldJoinersOff(Replica& victim);
  void ResetPeers(Replica& victim);
  void CutPeer(Replica& victim);
  void DelayStream(Replica& victim);
  void BreakStream(Replica& victim);
  void PauseLighthouse(Replica& victim);
  void RestartLighthouse(Replica& victim);
  void SecondLighthouse(Replica& victim);
  void CutLighthouses(Replica& victim);

  World& world_;
  Scheduler& scheduler_;
  std::vector<Fault> faults_;
  int longest_gap_ = 0;
  bool relented_ = false;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_NEMESIS_H_
