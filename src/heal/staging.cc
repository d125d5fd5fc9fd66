#include "heal/staging.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/status.h"
#include "device/memory.h"
#include "device/readiness.h"
#include "heal/transfer.h"

namespace stayline::heal {

absl::Status AwaitStreams(const std::vector<StateBuffer>& buffers, absl::Duration timeout,
                          const std::stop_token& stop) {
  Readiness ready;
  for (const StateBuffer& entry : buffers) {
    if (!OnGpu(entry.buffer)) continue;
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(entry.buffer.device.index));
    RETURN_IF_ERROR(Annotate(ready.Add(*gpu, entry.buffer), "'", entry.name, "'"));
  }
  return ready.Await(SteadyNow() + timeout, stop);
}

absl::StatusOr<Bytes> Staging::Read(const Buffer& chunk, const Buffer& next) {
  if (!OnGpu(chunk)) return MemoryOf(chunk);
  turn_ = 1 - turn_;
  const MutableBytes fetched = std::exchange(fetched_, {});
  if (fetched.data() != chunk.data || fetched.size() != chunk.bytes()) {
    RETURN_IF_ERROR(Begin(CopyOp::Way::kFetch, chunk, turn_));
  }
  if (next.device == chunk.device) {
    RETURN_IF_ERROR(Begin(CopyOp::Way::kFetch, next, 1 - turn_));
    fetched_ = MemoryOf(next);
  }
  ASSIGN_OR_RETURN(const BounceBuffer* bounce, BounceBufferFor(chunk, turn_));
  RETURN_IF_ERROR(bounce->Finish());
  return bounce->window().first(chunk.bytes());
}

absl::StatusOr<MutableBytes> Staging::RoomFor(const Buffer& chunk) {
  if (!OnGpu(chunk)) return MemoryOf(chunk);
  turn_ = 1 - turn_;
  fetched_ = {};
  ASSIGN_OR_RETURN(const BounceBuffer* bounce, BounceBufferFor(chunk, turn_));
  RETURN_IF_ERROR(bounce->Finish());
  return bounce->window().first(chunk.bytes());
}

absl::Status Staging::Write(const Buffer& chunk) {
  return OnGpu(chunk) ? Begin(CopyOp::Way::kDeliver, chunk, turn_) : absl::OkStatus();
}

absl::Status Staging::Flush() {
  absl::Status status;
  for (const auto& [key, bounce] : bounce_buffers_) status.Update(bounce.Finish());
  return status;
}

absl::Status Staging::Copy(const Buffer& from, const Buffer& to) {
  const auto chunk = [](const Buffer& whole, size_t offset) {
    return Stretch(AsBytes(whole), offset, kChunkBytes);
  };
  for (size_t offset = 0; offset < from.bytes(); offset += kChunkBytes) {
    ASSIGN_OR_RETURN(const Bytes bytes,
                     Read(chunk(from, offset), chunk(from, offset + kChunkBytes)));
    ASSIGN_OR_RETURN(const MutableBytes room, RoomFor(chunk(to, offset)));
    std::ranges::copy(bytes, room.begin());
    RETURN_IF_ERROR(Write(chunk(to, offset)));
  }
  fetched_ = {};
  return Flush();
}

absl::StatusOr<const BounceBuffer*> Staging::BounceBufferFor(const Buffer& chunk, int turn) {
  const std::pair key(chunk.device.index, turn);
  if (!bounce_buffers_.contains(key)) {
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(chunk.device.index));
    ASSIGN_OR_RETURN(BounceBuffer bounce, BounceBuffer::Open(*gpu, kChunkBytes));
    bounce_buffers_.emplace(key, std::move(bounce));
  }
  return &bounce_buffers_.at(key);
}

absl::Status Staging::Begin(CopyOp::Way way, const Buffer& chunk, int turn) {
  ASSIGN_OR_RETURN(const BounceBuffer* bounce, BounceBufferFor(chunk, turn));
  const CopyOp copy = {.way = way, .far = MemoryOf(chunk).data(), .bytes = chunk.bytes()};
  return bounce->Begin({&copy, 1});
}

}  // namespace stayline::heal
