// What becomes of an operation when its mesh is shut down.

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "backends/host/context.h"
#include "backends/host/memory_channel.h"
#include "base/clock.h"
#include "base/shared_memory.h"
#include "base/status.h"
#include "tests/support/given_links.h"
#include "tests/support/matchers.h"

namespace stayline::host {
namespace {

using test::Fails;
using test::Must;

// Rank 0 of two in an all-gather. The test writes what rank 1 would.
class MeshShutdown : public testing::Test {
 protected:
  // Each rank has `bytes`, and `arrived` of rank 1's have come.
  void Begin(size_t bytes, size_t arrived) {
    own_.assign(bytes, std::byte{1});
    all_.resize(2 * bytes);
    const Operation gather = Operation::AllGather(Buffer::Of(own_), Buffer::Of(all_));
    Operands operands;
    EXPECT_OK(Validate(gather, Rank(0), 2, operands));
    const Descriptor descriptor = Descriptor::Of(gather, operands, 0);
    const std::vector<std::byte> theirs(arrived, std::byte{2});
    const std::array<Bytes, 2> sent = {BytesOf(descriptor), theirs};
    EXPECT_EQ(peer_->Write(sent), sizeof(descriptor) + arrived);

    context_.Begin(descriptor, SteadyNow(), absl::Hours(1));
    mesh_.Send(Rank(1), own_);
  }

  absl::Status ShutDownAfterSending() {
    EXPECT_OK(context_.Agree());
    mesh_.Receive(Rank(1), std::span(all_).subspan(own_.size()));
    mesh_.Shutdown();
    return mesh_.Flush();
  }

  std::unique_ptr<Links> Connect() {
    const Fd memory = Must(SharedMemory::Allocate(MemoryChannelBytes()));
    const auto map = [&] { return Must(SharedMemory::Map(memory, MemoryChannelBytes())); };
    auto [near, far] = Must(net::Socket::Pair());
    peer_ = MakeMemoryChannel(std::move(far), map(), 1);
    return std::make_unique<test::GivenLinks>(Rank(1),
                                              MakeMemoryChannel(std::move(near), map(), 0));
  }

  const Roster roster_{"test", Rank(0), 2, {}};
  std::unique_ptr<Channel> peer_;
  Context context_{roster_, {}, Connect()};
  Mesh& mesh_ = context_.mesh();
  std::vector<std::byte> own_;
  std::vector<std::byte> all_;
};

TEST_F(MeshShutdown, ASmallOperationWhoseDataHasComeSucceeds) {
  Begin(2, 2);
  EXPECT_OK(ShutDownAfterSending());
  EXPECT_THAT(std::span(all_).subspan(2), testing::Each(std::byte{2}));
}

TEST_F(MeshShutdown, OneThatLacksSomeDoesNotWait) {
  Begin(2, 1);
  EXPECT_THAT(ShutDownAfterSending(), Fails(kAborted, "aborted"));
}

TEST_F(MeshShutdown, OneThatHasNotSentSendsNothing) {
  Begin(2, 2);
  mesh_.Shutdown();
  EXPECT_THAT(mesh_.Flush(), Fails(kAborted, "aborted"));
  EXPECT_EQ(peer_->Read(own_), 0);
}

TEST_F(MeshShutdown, ALargeOneStopsThoughItCouldGoOn) {
  Begin(kChunkBytes, kChunkBytes);
  EXPECT_THAT(ShutDownAfterSending(), Fails(kAborted, "aborted"));
}

}  // namespace
}  // namespace stayline::host
