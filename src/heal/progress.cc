#include "heal/progress.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/status.h"

namespace stayline::heal {
namespace {

uint64_t ChunksIn(uint64_t bytes) { return (bytes + kChunkBytes - 1) / kChunkBytes; }

}  // namespace

void Progress::Begin(const Snapshot& manifest) {
  std::vector<StateBuffer> shapes = manifest.Buffers();
  if (manifest.version != version_ || !CheckSameBuffers(shapes_, shapes).ok()) Clear();
  version_ = manifest.version;
  shapes_ = std::move(shapes);
  received_.resize(shapes_.size());
  for (size_t i = 0; i < shapes_.size(); ++i) {
    const bool replicated = shapes_[i].kind == StateKind::kReplicated;
    received_[i].resize(replicated ? ChunksIn(shapes_[i].buffer.bytes()) : 0);
  }
}

void Progress::Mark(const Request& range, bool received) {
  std::vector<uint8_t>& chunks = received_[range.buffer];
  if (chunks.empty()) return;
  std::fill_n(&chunks[range.offset / kChunkBytes], ChunksIn(range.size), received ? 1 : 0);
}

bool Progress::Has(const Request& chunk) const {
  const std::vector<uint8_t>& chunks = received_[chunk.buffer];
  return !chunks.empty() && chunks[chunk.offset / kChunkBytes] != 0;
}

uint64_t Progress::bytes() const {
  uint64_t total = 0;
  ForEachChunk(shapes_, [&](const Request& chunk, const Buffer& /*memory*/) {
    if (Has(chunk)) total += chunk.size;
    return absl::OkStatus();
  }).IgnoreError();
  return total;
}

absl::StatusOr<std::vector<StateBuffer>> Progress::CopyBuffers() {
  if (copy_ == nullptr) {
    size_t total = 0;
    for (const StateBuffer& entry : shapes_) total += entry.buffer.bytes();
    copy_.reset(new (std::nothrow) std::byte[total]);
    if (copy_ == nullptr) return Error(kExhausted, "no memory to stage ", total, " bytes");
    for (std::vector<uint8_t>& chunks : received_) std::ranges::fill(chunks, 0);
  }
  std::vector<StateBuffer> buffers = shapes_;
  std::byte* next = copy_.get();
  for (StateBuffer& entry : buffers) {
    entry.buffer.data = std::exchange(next, next + entry.buffer.bytes());
  }
  return buffers;
}

}  // namespace stayline::heal
