// A simulated lighthouse process around the real rules, and the streams to it.

#ifndef STAYLINE_TESTS_SIMULATION_LIGHTHOUSE_H_
#define STAYLINE_TESTS_SIMULATION_LIGHTHOUSE_H_

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "lighthouse/quorum/rules.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

// Keeps order in each direction, as TCP does. A one-way partition holds messages back.
struct Stream {
  Lighthouse& lighthouse;
  Replica& replica;
  lighthouse::SessionId session;
  Millis up_free_at = 0;
  Millis down_free_at = 0;
  bool for_presence = false;
  bool broken = false;      // It carries nothing more.
  bool closed = false;      // The lighthouse has forgotten it.
  int64_t step_heard = -1;  // As the lighthouse was last told.
};

class Lighthouse {
 public:
  explicit Lighthouse(World& world);

  bool alive() const { return alive_; }
  std::vector<protocol::JobStatus> Status() const { return rules_.Status(world_.scheduler.time()); }

  Stream& Accept(Replica& replica);
  // `stale` marks a copy of an old message, which the checker must not take for news.
  void Send(Stream& stream, protocol::Upward message, bool stale = false);
  // Each side finds out after its own delay.
  void Break(Stream& stream, Millis lighthouse_delay, Millis replica_delay);

  void Drain(const ReplicaName& replica);
  void Pause(Millis span) { paused_until_ = world_.scheduler.now() + span; }
  void Crash();
  // Holds back, for `span`, what the replica of that index sends to it, or what it sends back.
  enum class Way : uint8_t { kUp, kDown };
  void Cut(int replica, Way way, Millis span);

 private:
  // Runs `event` on the rules at `when`, or as soon after as the process runs.
  void Handle(Millis when, std::function<lighthouse::Effects()> event);
  // When something that is sent now gets under way.
  Millis OpenAt(const Stream& stream, Way way);
  void Tick();
  void Apply(lighthouse::Effects effects);
  void CheckOffers(lighthouse::Effects& effects);
  void Deliver(Stream& stream, std::function<void()> event);

  World& world_;
  lighthouse::Rules rules_;
  std::vector<std::unique_ptr<Stream>> streams_;  // By session.
  bool alive_ = true;
  Millis paused_until_ = 0;
  std::map<std::pair<int, Way>, Millis> cut_until_;
  std::list<std::function<lighthouse::Effects()>> backlog_;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_LIGHTHOUSE_H_
