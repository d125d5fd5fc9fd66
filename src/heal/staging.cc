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

absl::StatusOr<Bytes> Staging::Read(const Buffer& chunk) {
  ASSIGN_OR_RETURN(const Bytes bytes, RoomFor(chunk));
  RETURN_IF_ERROR(Carry(Trip::Way::kFetch, chunk));
  return bytes;
}

absl::StatusOr<MutableBytes> Staging::RoomFor(const Buffer& chunk) {
  if (!OnGpu(chunk)) return MemoryOf(chunk);
  const int index = chunk.device.index;
  if (!docks_.contains(index)) {
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(index));
    ASSIGN_OR_RETURN(Dock dock, Dock::Open(*gpu, kChunkBytes));
    docks_.emplace(index, std::move(dock));
  }
  return docks_.at(index).window().first(chunk.bytes());
}

absl::Status Staging::Write(const Buffer& chunk) { return Carry(Trip::Way::kDeliver, chunk); }

absl::Status Staging::Copy(const Buffer& from, const Buffer& to) {
  for (size_t offset = 0; offset < from.bytes(); offset += kChunkBytes) {
    const Buffer target = Stretch(AsBytes(to), offset, kChunkBytes);
    ASSIGN_OR_RETURN(const Bytes bytes, Read(Stretch(AsBytes(from), offset, kChunkBytes)));
    ASSIGN_OR_RETURN(const MutableBytes room, RoomFor(target));
    std::ranges::copy(bytes, room.begin());
    RETURN_IF_ERROR(Write(target));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Staging::Digest(const Buffer& buffer, uint64_t seed) {
  for (size_t offset = 0; offset < buffer.bytes(); offset += kChunkBytes) {
    ASSIGN_OR_RETURN(const Bytes bytes, Read(Stretch(AsBytes(buffer), offset, kChunkBytes)));
    seed = Hash(bytes, seed);
  }
  return seed;
}

absl::Status Staging::Carry(Trip::Way way, const Buffer& chunk) {
  if (!OnGpu(chunk)) return absl::OkStatus();
  const Trip trip = {.way = way, .far = MemoryOf(chunk).data(), .bytes = chunk.bytes()};
  return docks_.at(chunk.device.index).Carry({&trip, 1});
}

}  // namespace stayline::heal
