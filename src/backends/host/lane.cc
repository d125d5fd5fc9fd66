#include "backends/host/lane.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/host/memory_channel.h"
#include "backends/host/socket_channel.h"
#include "base/shared_memory.h"
#include "base/status.h"

namespace stayline::host {

// A chunk stays in a core's cache while it is worked on. Chunks shrink as the group grows, so that
// up to 96 ranks a rank maps at most 16 MiB for a lane.
size_t ChunkBytes(int ranks) {
  constexpr size_t kKiB = 1024;
  return std::clamp(std::bit_floor(1536 * kKiB / ranks), 16 * kKiB, 256 * kKiB);
}

absl::StatusOr<Channels> OpenChannels(PeerSockets links, const Roster& roster) {
  const size_t chunk_bytes = ChunkBytes(roster.size());
  Channels channels(roster.size());
  for (const Rank peer : roster.peers()) {
    auto& [socket, memory] = links[peer];
    if (!memory.valid()) {
      channels[peer] = MakeSocketChannel(std::move(socket), chunk_bytes);
      continue;
    }
    ASSIGN_OR_RETURN(SharedMemory shared,
                     SharedMemory::Map(memory, MemoryChannelBytes(chunk_bytes)));
    channels[peer] = MakeMemoryChannel(std::move(socket), std::move(shared), chunk_bytes,
                                       peer < roster.rank() ? 1 : 0);
  }
  return channels;
}

}  // namespace stayline::host
