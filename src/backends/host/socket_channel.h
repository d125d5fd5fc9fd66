// The Channel between two ranks that share no memory.

#ifndef STAYLINE_BACKENDS_HOST_SOCKET_CHANNEL_H_
#define STAYLINE_BACKENDS_HOST_SOCKET_CHANNEL_H_

#include <memory>

#include "backends/host/channel.h"
#include "net/socket.h"

namespace stayline::host {

// A channel over a stream socket. Peek goes through a staging area of about a chunk; Read and
// Write use the caller's memory directly.
std::unique_ptr<Channel> MakeSocketChannel(net::Socket socket);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_SOCKET_CHANNEL_H_
