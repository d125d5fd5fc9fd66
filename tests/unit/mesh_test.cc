// What becomes of an operation when its mesh is shut down.

#include "backends/host/mesh.h"

#include <array>
#include <memory>
#include <vector>

#include "backends/host/algorithms.h"
#include "backends/host/lane.h"
#include "backends/host/memory_channel.h"
#include "base/clock.h"
#include "base/shared_memory.h"
#include "base/status.h"
#include "tests/support/matchers.h"

namespace stayline::host {
namespace {

using test::Fails;
using test::Must;

// Rank 0 of an all-gather of `bytes` from each, shut down when `arrived` of its peer's have come.
absl::StatusOr<std::vector<uint8_t>> GatherAfterShutdown(size_t bytes, size_t arrived) {
  const size_t chunk = ChunkBytes(2);
  const Fd memory = Must(SharedMemory::Allocate(MemoryChannelBytes(chunk)));
  const auto open = [&](net::Socket socket, int side) {
    return MakeMemoryChannel(
        std::move(socket), Must(SharedMemory::Map(memory, MemoryChannelBytes(chunk))), chunk, side);
  };
  auto [near, far] = Must(net::Socket::Pair());
  Channels channels(2);
  channels[1] = open(std::move(near), 0);
  const std::unique_ptr<Channel> peer = open(std::move(far), 1);
  const Roster roster("test", Rank(0), 2, {});
  Mesh mesh(roster, std::move(channels), chunk);

  std::vector<uint8_t> own(bytes, 1);
  std::vector<uint8_t> all(2 * bytes);
  const Operation gather = Operation::AllGather(Buffer::Of(own), Buffer::Of(all));
  Operands operands;
  EXPECT_OK(Validate(gather, Rank(0), 2, operands));
  const Descriptor descriptor = Descriptor::Of(gather, operands, 0);
  const std::vector<std::byte> theirs(arrived, std::byte{2});
  const std::array<Bytes, 2> sent = {BytesOf(descriptor), theirs};
  EXPECT_EQ(peer->Write(sent), sizeof(descriptor) + arrived);

  mesh.Begin(descriptor, SteadyNow(), absl::Hours(1));
  mesh.Shutdown();
  RETURN_IF_ERROR(AllGather(mesh, operands));
  return all;
}

TEST(MeshShutdown, ASmallOperationWhoseDataHasComeSucceeds) {
  EXPECT_THAT(Must(GatherAfterShutdown(2, 2)), testing::ElementsAre(1, 1, 2, 2));
}

TEST(MeshShutdown, OneThatLacksSomeDoesNotWait) {
  EXPECT_THAT(GatherAfterShutdown(2, 1).status(), Fails(kAborted, "aborted"));
}

TEST(MeshShutdown, ALargeOneStopsThoughItCouldGoOn) {
  EXPECT_THAT(GatherAfterShutdown(ChunkBytes(2), ChunkBytes(2)).status(),
              Fails(kAborted, "aborted"));
}

}  // namespace
}  // namespace stayline::host
