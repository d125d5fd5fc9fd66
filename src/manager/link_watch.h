// One of a QuorumSession's watches. Its owner starts it once.

#ifndef STAYLINE_MANAGER_LINK_WATCH_H_
#define STAYLINE_MANAGER_LINK_WATCH_H_

#include <functional>
#include <stop_token>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/host/host_communicator.h"
#include "stayline/ids.h"

namespace stayline {

// Notices when the network between this shard and a neighbour fails, though both live. It watches
// the connections that carry votes: so little is sent on those that silence can only be the
// network's, and they reach every member, whatever backend moves the data.
class LinkWatch {
 public:
  // `on_down` is called at most once, on a thread of this object's.
  absl::Status Start(const host::HostCommunicator::Sockets& links, absl::Duration timeout,
                     std::function<void(Rank)> on_down);
  ~LinkWatch();

 private:
  std::stop_source stop_;
  std::thread thread_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_LINK_WATCH_H_
