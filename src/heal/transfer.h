// What travels on a healing connection, after the handshake. The source sends a ChunkHeader and the
// manifest. Then the joiner sends requests, and the source answers each in turn with a ChunkHeader
// and the bytes. The bytes of a large request go from GPU to GPU instead, by a GpuLink. For a
// range that the joiner has kept from an earlier heal, it asks for the ChunkHeader alone.

#ifndef STAYLINE_HEAL_TRANSFER_H_
#define STAYLINE_HEAL_TRANSFER_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stop_token>
#include <vector>

#include "base/bytes.h"
#include "base/hash.h"
#include "base/status.h"
#include "device/memory.h"
#include "stayline/ids.h"
#include "stayline/state.h"

namespace stayline::heal {

inline constexpr uint64_t kChunkBytes = uint64_t{512} << 10;

inline constexpr uint64_t kGpuChunkBytes = uint64_t{64} << 20;

// Messages over NCCL to and from the quorum's other members. A call returns when the buffer is no
// longer in use, which `stop` hastens. If it fails at one end, it does at the other.
struct GpuLink {
  using Transfer =
      std::function<absl::Status(const Buffer&, Rank peer, const std::stop_token& stop)>;

  int gpu = 0;  // The only one that it serves.
  Rank rank;
  Transfer send;
  Transfer receive;

  bool Carries(const Buffer& buffer) const { return OnGpu(buffer) && buffer.device.index == gpu; }
};

struct Request {
  uint64_t buffer = 0;  // An index into Snapshot::Buffers().
  uint64_t offset = 0;
  uint64_t size = 0;  // At most kChunkBytes if the socket carries them, else kGpuChunkBytes.
};

// A request as it is sent.
struct WireRequest {
  Request request;
  // The joiner's rank, for the bytes to go over the GpuLink. The source may decline with an empty
  // ChunkHeader.
  int64_t gpu_link_to = -1;
  // If not 0, no bytes follow the ChunkHeader, whose checksum is that of device/checksum.h.
  uint64_t checksum_only = 0;

  bool wants_bytes_on_socket() const { return gpu_link_to < 0 && checksum_only == 0; }
};

struct ChunkHeader {
  uint64_t size = 0;
  uint64_t checksum = 0;

  // The checksum covers the request too, so bytes from the wrong place do not pass.
  static ChunkHeader Of(Bytes bytes, const Request& request = {}) {
    return {.size = bytes.size(), .checksum = Hash(bytes, Hash(BytesOf(request)))};
  }

  friend bool operator==(const ChunkHeader&, const ChunkHeader&) = default;
};

// The memory that `request` stands for, which must lie within `buffers`.
inline Buffer ChunkOf(const std::vector<StateBuffer>& buffers, const Request& request) {
  return AsBytes(buffers[request.buffer].buffer).Slice(request.offset, request.size);
}

// Calls `visit(request, chunk)` on each chunk of `buffers` in turn, until one call fails.
template <typename Visitor>
absl::Status ForEachChunk(const std::vector<StateBuffer>& buffers, const Visitor& visit) {
  for (uint64_t index = 0; index < buffers.size(); ++index) {
    const Buffer whole = AsBytes(buffers[index].buffer);
    for (uint64_t offset = 0; offset < whole.count; offset += kChunkBytes) {
      const Request request = {index, offset, std::min(kChunkBytes, whole.count - offset)};
      RETURN_IF_ERROR(
          visit(request, whole.data == nullptr ? Buffer() : whole.Slice(offset, request.size)));
    }
  }
  return absl::OkStatus();
}

// A source answers only calls that are made for its present quorum.
inline uint64_t SessionOf(QuorumId quorum) { return Hash(BytesOf(quorum)); }

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_TRANSFER_H_
