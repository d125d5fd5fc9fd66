// Connects every pair of ranks: each calls the ranks below it and answers those above.

#ifndef STAYLINE_BACKENDS_HOST_CONNECT_H_
#define STAYLINE_BACKENDS_HOST_CONNECT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "backends/host/lane.h"
#include "group/roster.h"
#include "net/listener.h"
#include "net/waiter.h"

namespace stayline::host {

// Returns when all ranks have connected. `number` tells the lanes of one group apart.
absl::StatusOr<PeerSockets> ConnectLane(net::Listener& listener, const Roster& roster,
                                        const std::vector<std::string>& handles, int number,
                                        const net::Waiter& waiter);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CONNECT_H_
