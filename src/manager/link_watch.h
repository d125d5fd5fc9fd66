// One of a QuorumSession's watches. Its owner starts and stops it from one thread at a time.

#ifndef STAYLINE_MANAGER_LINK_WATCH_H_
#define STAYLINE_MANAGER_LINK_WATCH_H_

#include <functional>
#include <stop_token>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/host/lane.h"
#include "stayline/ids.h"

namespace stayline {

// Notices when the network between this shard and a peer fails, though both live. It watches the
// connections that carry votes: so little is sent on those that silence can only be the network's,
// and they take the same route as the data, whatever backend moves that.
class LinkWatch {
 public:
  // `on_down` is called at most once, on a thread of this object's. The sockets of `links` must
  // stay open until Stop.
  absl::Status Start(const host::PeerSockets& links, absl::Duration timeout,
                     std::function<void(Rank)> on_down);
  void Stop();
  ~LinkWatch() { Stop(); }

 private:
  std::stop_source stop_;
  std::thread thread_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_LINK_WATCH_H_
