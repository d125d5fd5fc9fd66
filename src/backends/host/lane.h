// A connection to every peer: as descriptors, which can be handed to another process, and as
// channels.

#ifndef STAYLINE_BACKENDS_HOST_LANE_H_
#define STAYLINE_BACKENDS_HOST_LANE_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

#include "backends/host/channel.h"
#include "base/fd.h"
#include "group/roster.h"
#include "net/socket.h"

namespace stayline::host {

struct PeerSocket {
  net::Socket socket;
  Fd memory;  // Valid if the pair shares memory. It has MemoryChannelBytes.
};

// By rank. This rank's own place is empty.
using PeerSockets = std::vector<PeerSocket>;
using Channels = std::vector<std::unique_ptr<Channel>>;

// The most that an algorithm may Peek at once.
size_t ChunkBytes(int ranks);

absl::StatusOr<Channels> OpenChannels(PeerSockets links, const Roster& roster);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_LANE_H_
