// What the lighthouse's rules give back. The server, or the simulator, carries it out.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_EFFECTS_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_EFFECTS_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "protocol/messages.h"

namespace stayline::lighthouse {

// Names one stream. Never used twice.
using SessionId = Number<struct SessionTag, uint64_t>;

// What the rules want done about an event, in this order.
struct Effects {
  struct Delivery {
    SessionId to;
    protocol::Downward message;
  };

  void SendLast(SessionId to, protocol::Downward message) {
    deliveries.push_back({to, std::move(message)});
    closures.push_back(to);
  }

  std::vector<Delivery> deliveries;
  std::vector<SessionId> closures;  // The rules have already forgotten these.
  std::vector<std::string> log;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_EFFECTS_H_
