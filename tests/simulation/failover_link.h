// A simulated replica's streams of presence, for the seeds with a list of lighthouses: the second
// driver of protocol::Failover, beside client::FailoverLink.

#ifndef STAYLINE_TESTS_SIMULATION_FAILOVER_LINK_H_
#define STAYLINE_TESTS_SIMULATION_FAILOVER_LINK_H_

#include <optional>
#include <vector>

#include "protocol/failover.h"
#include "tests/simulation/lighthouse.h"
#include "tests/simulation/world.h"

namespace stayline::simulation {

class FailoverLink {
 public:
  FailoverLink(World& world, Replica& replica, const protocol::Hello& identity);

  // The address at which the session belongs.
  std::optional<int> address() const;

  // Opens the streams that are missing.
  void Connect();
  // These ignore a stream that is not one of them.
  void OnMessage(const Stream& stream, const protocol::Downward& message);
  void OnDisconnected(const Stream& stream);
  // Returns whether the session is to move.
  bool Advance();
  // For good. The lighthouses find out after `delay`.
  void Close(Millis delay);

 private:
  World& world_;
  Replica& replica_;
  const protocol::Hello hello_;
  std::vector<int> list_;         // Of addresses.
  std::vector<Stream*> streams_;  // In the list's order.
  protocol::Failover failover_;
  Millis timer_at_ = 0;
  bool closed_ = false;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_FAILOVER_LINK_H_
