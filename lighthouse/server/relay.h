// Carries the connections that the Gate has admitted, on a thread that does nothing for strangers.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_RELAY_H_
#define STAYLINE_LIGHTHOUSE_SERVER_RELAY_H_

#include <stop_token>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "lighthouse/server/poller.h"
#include "lighthouse/server/tunnel.h"

namespace stayline::lighthouse {

// It keeps each tunnel until either side closes, and closes all when it is destroyed.
class Relay {
 public:
  explicit Relay(Poller poller);

  // `tunnel` is attached. Any thread may call this.
  void Add(Tunnel tunnel);

 private:
  void Run(const std::stop_token& stop);
  std::vector<Tunnel> TakeAdded();

  const Poller poller_;
  Mutex mutex_;
  std::vector<Tunnel> added_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_RELAY_H_
