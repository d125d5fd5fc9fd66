#ifndef STAYLINE_BACKENDS_HOST_MEMORY_CHANNEL_H_
#define STAYLINE_BACKENDS_HOST_MEMORY_CHANNEL_H_

#include <memory>

#include "backends/host/channel.h"
#include "backends/host/shared_rings.h"
#include "net/socket.h"

namespace stayline::host {

// A channel through shared memory, of which this rank is `side`. Moving bytes takes no system call,
// and Peek copies nothing. The socket carries no data: a byte on it wakes a sleeping peer, and its
// end tells of the peer's death.
std::unique_ptr<Channel> MakeMemoryChannel(net::Socket socket, SharedRings rings, int side);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_MEMORY_CHANNEL_H_
