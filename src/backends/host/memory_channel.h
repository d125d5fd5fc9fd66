// The Channel between two ranks on one host.

#ifndef STAYLINE_BACKENDS_HOST_MEMORY_CHANNEL_H_
#define STAYLINE_BACKENDS_HOST_MEMORY_CHANNEL_H_

#include <cstddef>
#include <memory>

#include "backends/host/channel.h"
#include "base/shared_memory.h"
#include "net/socket.h"

namespace stayline::host {

// How much memory a channel maps. Only what its traffic touches takes up any.
size_t MemoryChannelBytes();

// A channel through shared memory, of which this rank is `side`, 0 or 1. Moving bytes takes no
// system call, and Peek copies nothing. The socket carries no data: a byte on it wakes a sleeping
// peer, and its end tells of the peer's death.
std::unique_ptr<Channel> MakeMemoryChannel(net::Socket socket, SharedMemory memory, int side);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_MEMORY_CHANNEL_H_
