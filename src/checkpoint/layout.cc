#include "checkpoint/layout.h"

#include <algorithm>

#include "absl/strings/str_format.h"

#include "base/hash.h"
#include "heal/transfer.h"

namespace stayline::checkpoint {
namespace {

uint64_t ReplicatedSize(const std::vector<StateBuffer>& buffers) {
  uint64_t size = 0;
  for (const StateBuffer& entry : buffers) {
    if (entry.kind == StateKind::kReplicated) size += StoredSize(entry.buffer.bytes());
  }
  return size;
}

}  // namespace

uint64_t StoredSize(uint64_t bytes) {
  const uint64_t chunks = (bytes + heal::kChunkBytes - 1) / heal::kChunkBytes;
  return bytes + (sizeof(heal::ChunkHeader) * chunks);
}

int PartsFor(const std::vector<StateBuffer>& buffers, int writers) {
  constexpr uint64_t kLeastPart = uint64_t{32} << 20;
  const auto parts = std::min<uint64_t>(
      {static_cast<uint64_t>(writers), kMostParts, ReplicatedSize(buffers) / kLeastPart});
  return parts > 1 ? static_cast<int>(parts) : 0;
}

std::vector<Segment> SegmentsOf(const std::vector<StateBuffer>& buffers, int parts) {
  const uint64_t length = parts == 0 ? 0 : (ReplicatedSize(buffers) + parts - 1) / parts;
  std::vector<Segment> segments;
  uint64_t replicated = 0;
  for (const StateBuffer& entry : buffers) {
    uint64_t left = StoredSize(entry.buffer.bytes());
    if (parts == 0 || entry.kind != StateKind::kReplicated) {
      segments.push_back({.size = left});
      continue;
    }
    while (left > 0) {
      const uint64_t size = std::min(left, length - (replicated % length));
      segments.push_back({static_cast<int>(replicated / length), size});
      replicated += size;
      left -= size;
    }
  }
  return segments;
}

std::string PartSuffix(const std::vector<StateBuffer>& buffers, int part, int parts) {
  uint64_t order = 0;
  for (const StateBuffer& entry : buffers) {
    const bool replicated = entry.kind == StateKind::kReplicated;
    order = Hash(BytesOf(replicated ? entry.name : ""),
                 order + (replicated ? entry.buffer.bytes() : 1));
  }
  return absl::StrFormat("%s%d-of-%d-%016x", kPart, part, parts, order);
}

}  // namespace stayline::checkpoint
