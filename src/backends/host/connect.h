// Connects every pair of ranks: each calls the ranks below it and answers those above.

#ifndef STAYLINE_BACKENDS_HOST_CONNECT_H_
#define STAYLINE_BACKENDS_HOST_CONNECT_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "backends/host/channel.h"
#include "group/roster.h"
#include "net/listener.h"
#include "net/waiter.h"

namespace stayline::host {

using Channels = std::vector<std::unique_ptr<Channel>>;  // By rank; null for this one.

// A channel to every peer.
struct Lane {
  Channels channels;
  // The most that an algorithm may Peek at once. All ranks have the same.
  size_t chunk_bytes = 0;
};

// Returns when all ranks have connected. `number` tells the lanes of one group apart.
absl::StatusOr<Lane> ConnectLane(net::Listener& listener, const Roster& roster,
                                 const std::vector<std::string>& handles, int number,
                                 const net::Waiter& waiter);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CONNECT_H_
