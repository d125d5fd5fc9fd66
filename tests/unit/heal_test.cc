#include <algorithm>
#include <future>
#include <mutex>
#include <numeric>

#include "base/status.h"
#include "device/memory.h"
#include "heal/restoration.h"
#include "heal/source.h"
#include "heal/transfer.h"
#include "tests/support/matchers.h"
#include "tests/support/threads.h"

namespace stayline::heal {
namespace {

using test::Fails;
using test::Must;
using testing::Each;

constexpr QuorumId kQuorum = {3, 4};
constexpr Version kVersion = {Step(7), {2, 9}};
constexpr size_t kCount = (10 * kChunkBytes / sizeof(int)) + 3;

struct Replica {
  explicit Replica(int fill) : weights(kCount, fill), statistics(kCount, fill) {
    EXPECT_OK(registry.AddBuffer("weights", Buffer::Of(weights), StateKind::kReplicated));
    EXPECT_OK(registry.AddBuffer("statistics", Buffer::Of(statistics), StateKind::kCopied));
  }

  void Serve(Version version = kVersion) {
    source.emplace(listener, kQuorum, Must(registry.Capture(version)), std::nullopt,
                   [](const absl::Status& error) { ADD_FAILURE() << error; });
  }

  absl::Status Restore(const PullOptions& options, bool stage,
                       const std::function<void()>& before_overwrite) const {
    ASSIGN_OR_RETURN(const auto restoration, Restoration::FromPeers(registry, options));
    RETURN_IF_ERROR(restoration->Check());
    if (stage) RETURN_IF_ERROR(restoration->Copy());
    before_overwrite();
    RETURN_IF_ERROR(restoration->Overwrite());
    return restoration->Load();
  }

  absl::Status HealFrom(
      const std::vector<const Replica*>& sources, bool stage,
      const std::function<void()>& before_overwrite = [] {}) const {
    PullOptions options = {.quorum = kQuorum, .version = kVersion, .timeout = test::kPatience};
    for (const Replica* peer : sources) {
      options.sources.push_back({{"peer"}, peer->listener.handle()});
    }
    return Restore(options, stage, before_overwrite);
  }

  std::vector<int> weights;
  std::vector<int> statistics;
  Registry registry;
  net::Listener listener = Must(net::Listener::Open({}));
  std::optional<Source> source;
};

// Sends the manifest, and leaves the rest to the test.
net::Socket AnswerAs(Replica& source, const net::Waiter& waiter) {
  net::Socket socket = Must(source.listener.Accept(SessionOf(kQuorum), waiter)).socket;
  const std::string manifest = EncodeManifest(Must(source.registry.Capture(kVersion)));
  EXPECT_OK(socket.Send(BytesOf(ChunkHeader::Of(BytesOf(manifest))), waiter));
  EXPECT_OK(socket.Send(BytesOf(manifest), waiter));
  return socket;
}

TEST(Heal, TakesReplicatedStateFromAllAndCopiedStateFromOne) {
  Replica a(1);
  Replica b(2);
  std::iota(a.weights.begin(), a.weights.end(), 0);
  std::ranges::copy(a.weights, b.weights.begin());
  a.Serve();
  b.Serve();
  std::ranges::fill(a.statistics, 9);  // As a forward pass would.

  test::InParallel(2, [&](int stage) {
    const Replica joiner(0);
    ASSERT_OK(joiner.HealFrom({&a, &b}, stage == 1));
    EXPECT_EQ(joiner.weights, a.weights);
    EXPECT_THAT(joiner.statistics, Each(1));
  });
}

TEST(Heal, PassesOverASourceThatHasOtherCopiedBuffers) {
  Replica a(1);
  Replica b(2);
  std::vector<int> extra(3);
  ASSERT_OK(b.registry.AddBuffer("extra", Buffer::Of(extra), StateKind::kCopied));
  a.Serve();
  b.Serve();
  const Replica joiner(0);
  ASSERT_OK(joiner.HealFrom({&a, &b}, false));
  EXPECT_THAT(joiner.weights, Each(1));
}

TEST(Heal, CreatesBuffersThatAFreshReplicaLacks) {
  Replica a(1);
  Replica joiner(0);
  std::vector<double> moments = {1, 2, 3};
  ASSERT_OK(a.registry.Add(
      "optimizer", {.save = [&] { return State{{{"moments", Buffer::Of(moments)}}, "step 7"}; }}));
  std::vector<double> created;
  std::string metadata;
  ASSERT_OK(
      joiner.registry.Add("optimizer", {.save = [] { return State{}; },
                                        .allocate =
                                            [&](State incoming) {
                                              created.resize(incoming.buffers[0].buffer.count);
                                              incoming.buffers[0].buffer = Buffer::Of(created);
                                              return incoming;
                                            },
                                        .load =
                                            [&](const std::string& bytes) {
                                              metadata = bytes;
                                              return absl::OkStatus();
                                            }}));
  a.Serve();
  ASSERT_OK(joiner.HealFrom({&a}, false));
  EXPECT_EQ(created, moments);
  EXPECT_EQ(metadata, "step 7");
}

TEST(Heal, FailsIfTheSourceClosesItsStepMidway) {
  Replica a(1);
  a.Serve();
  const Replica joiner(0);
  EXPECT_THAT(joiner.HealFrom({&a}, false, [&] { a.source.reset(); }), Fails(kPeerLost, "peer"));
}

TEST(Heal, GoesOnFromTheRestIfASourceIsLostOrFallsSilent) {
  Replica a(1);
  Replica lost(1);
  Replica silent(1);
  a.Serve();
  lost.Serve();
  const Replica joiner(0);
  std::stop_source revocation;
  std::promise<void> asked;
  std::once_flag once;
  const PullOptions options = {
      .sources = {{{"a"}, a.listener.handle()},
                  {{"lost"}, lost.listener.handle()},
                  {{"silent"}, silent.listener.handle()}},
      .quorum = kQuorum,
      .version = kVersion,
      .timeout = test::kPatience,
      .stop = revocation.get_token(),
      // So that chunks are left for the silent one.
      .on_progress = [&] { std::call_once(once, [&] { asked.get_future().wait(); }); },
      .grace = [] { return absl::Seconds(2); }};
  test::InParallel(2, [&](int role) {
    if (role == 0) {
      EXPECT_OK(joiner.Restore(options, false, [&] { lost.source.reset(); }));
      return;
    }
    const net::Waiter waiter = Must(net::Waiter::Create(test::kPatience, {}));
    const net::Socket socket = AnswerAs(silent, waiter);
    WireRequest ask;
    EXPECT_OK(socket.Receive(MutableBytesOf(ask), waiter));
    asked.set_value();
    revocation.request_stop();
    while (socket.Receive(MutableBytesOf(ask), waiter).ok()) {
    }
  });
  EXPECT_THAT(joiner.weights, Each(1));
}

TEST(Heal, RefusesAnotherVersionOrShapeBeforeTouchingAnything) {
  const auto untouched = [] { ADD_FAILURE() << "the old state was given up"; };
  Replica a(1);
  Replica joiner(0);
  a.Serve({Step(8), kQuorum});
  EXPECT_THAT(joiner.HealFrom({&a}, false, untouched),
              Fails(kCorrupt, "not at the quorum's version"));

  std::vector<float> values(3);
  const auto first = [&](size_t count) {
    return StateHooks{
        .save = [&values, count] { return State{{{"m", Buffer::Of(values.data(), count)}}}; }};
  };
  ASSERT_OK(a.registry.Add("extra", first(3)));
  a.Serve();
  EXPECT_THAT(joiner.HealFrom({&a}, false, untouched), Fails(kRanksDisagree, "peer has 'extra'"));
  ASSERT_OK(joiner.registry.Add("extra", first(2)));
  EXPECT_THAT(joiner.HealFrom({&a}, false, untouched),
              Fails(kRanksDisagree, "'m', float32[2], here and 'm', float32[3], on the peer"));
}

TEST(Heal, AFlippedBitFailsAndAStagedReplicaKeepsItsState) {
  Replica a(1);
  const Replica joiner(0);
  test::InParallel(2, [&](int role) {
    if (role == 0) {
      EXPECT_THAT(joiner.HealFrom({&a}, true), Fails(kCorrupt, "fails its checksum at byte 0"));
      return;
    }
    const net::Waiter waiter = Must(net::Waiter::Create(test::kPatience, {}));
    const net::Socket socket = AnswerAs(a, waiter);
    WireRequest ask;
    ASSERT_OK(socket.Receive(MutableBytesOf(ask), waiter));
    const MutableBytes bytes = MemoryOf(Buffer::Of(a.statistics)).first(ask.request.size);
    ASSERT_OK(socket.Send(BytesOf(ChunkHeader::Of(bytes, ask.request)), waiter));
    bytes[100] ^= std::byte{1};
    ASSERT_OK(socket.Send(bytes, waiter));
    while (socket.Receive(MutableBytesOf(ask), waiter).ok()) {
    }
  });
  EXPECT_THAT(joiner.statistics, Each(0));
}

TEST(Registry, SaysWhatIsWrongWithARegistration) {
  Replica a(0);
  EXPECT_THAT(a.registry.AddBuffer("weights", {}, StateKind::kCopied),
              Fails(kBadArgument, "already"));
  EXPECT_THAT(a.registry.AddBuffer("null", {.count = 1}, StateKind::kCopied),
              Fails(kBadArgument, "null pointer"));
  EXPECT_THAT(a.registry.Add("empty", {}), Fails(kBadArgument, "no save hook"));
  ASSERT_OK(a.registry.Add(
      "big", {.save = [] { return State{.metadata = std::string(kMaxMetadataBytes + 1, 'x')}; }}));
  EXPECT_THAT(a.registry.Capture(kVersion).status(),
              Fails(kBadArgument, "metadata exceeds the limit"));
}

}  // namespace
}  // namespace stayline::heal
