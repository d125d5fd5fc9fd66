#include <sys/socket.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <numeric>

#include "base/status.h"
#include "checkpoint/folder.h"
#include "device/checksum.h"
#include "device/memory.h"
#include "heal/capture.h"
#include "heal/restoration.h"
#include "heal/source.h"
#include "heal/transfer.h"
#include "tests/support/job.h"
#include "tests/support/matchers.h"
#include "tests/support/process.h"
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
    source.emplace(listener, kQuorum, Must(StateCapture(registry).Whole(version)), std::nullopt,
                   [](const absl::Status& error) { ADD_FAILURE() << error; });
  }

  absl::Status Restore(const PullOptions& options, bool stage,
                       const std::function<void()>& before_overwrite) const {
    ASSIGN_OR_RETURN(const auto restoration, Restoration::FromPeers(registry, options, progress));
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
  mutable Progress progress;
  net::Listener listener = Must(net::Listener::Open({}));
  std::optional<Source> source;
};

// Sends the manifest, and leaves the rest to the test.
net::Socket AnswerAs(Replica& source, const net::Waiter& waiter, Version version = kVersion) {
  net::Socket socket = Must(source.listener.Accept(SessionOf(kQuorum), waiter)).socket;
  const std::string manifest = EncodeManifest(Must(StateCapture(source.registry).Whole(version)));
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

// A joiner, and a source that counts the bytes which it sends. The parameter says whether the first
// heal goes into a second copy.
class InterruptedHeal : public testing::TestWithParam<bool> {
 protected:
  static constexpr size_t kBufferBytes = kCount * sizeof(int);
  static constexpr size_t kKeptBytes = 4 * kChunkBytes;

  InterruptedHeal() { std::iota(source_.weights.begin(), source_.weights.end(), 0); }

  // All of the statistics come, and the first chunks of the weights.
  void Interrupt() {
    EXPECT_THAT(Heal(GetParam(), kVersion, kBufferBytes + kKeptBytes), Fails(kPeerLost, "peer"));
    EXPECT_EQ(joiner_.progress.bytes(), kKeptBytes);
    std::ranges::fill(source_.statistics, 5);
  }

  void ExpectToHealBySending(size_t bytes, bool stage, Version version = kVersion) {
    ASSERT_OK(Heal(stage, version, SIZE_MAX));
    EXPECT_EQ(sent_, bytes);
    EXPECT_EQ(joiner_.weights, source_.weights);
    EXPECT_THAT(joiner_.statistics, Each(5));
    EXPECT_EQ(joiner_.progress.bytes(), 0);
    EXPECT_FALSE(joiner_.progress.has_copy());
  }

  // The source closes its end once it has sent `limit` bytes.
  absl::Status Heal(bool stage, Version version, size_t limit) {
    const std::jthread server([=, this] { Serve(version, limit); });
    return joiner_.Restore({.sources = {{{"peer"}, source_.listener.handle()}},
                            .quorum = kQuorum,
                            .version = version,
                            .timeout = test::kPatience},
                           stage, [] {});
  }

  void Serve(Version version, size_t limit) {
    const net::Waiter waiter = Must(net::Waiter::Create(test::kPatience, {}));
    const net::Socket socket = AnswerAs(source_, waiter, version);
    const Snapshot snapshot = Must(StateCapture(source_.registry).Whole(version));
    sent_ = 0;
    for (WireRequest ask; socket.Receive(MutableBytesOf(ask), waiter).ok();) {
      if (sent_ == limit) continue;
      const Buffer chunk = ChunkOf(snapshot.Buffers(), ask.request);
      if (ask.checksum_only != 0) {
        ASSERT_OK(socket.Send(BytesOf(ChunkHeader{chunk.bytes(), Must(Checksum(chunk))}), waiter));
        continue;
      }
      ASSERT_OK(socket.Send(BytesOf(ChunkHeader::Of(MemoryOf(chunk), ask.request)), waiter));
      ASSERT_OK(socket.Send(MemoryOf(chunk), waiter));
      sent_ += chunk.bytes();
      if (sent_ == limit) shutdown(socket.fd(), SHUT_WR);
    }
  }

  Replica source_{1};
  Replica joiner_{0};
  size_t sent_ = 0;
};

TEST_P(InterruptedHeal, MovesOnlyTheMissingChunksAndTheCopiedBuffers) {
  Interrupt();
  ExpectToHealBySending((2 * kBufferBytes) - kKeptBytes, GetParam());
}

TEST_P(InterruptedHeal, GoesOnInTheCopyButNotIntoANewOne) {
  Interrupt();
  ExpectToHealBySending((2 * kBufferBytes) - (GetParam() ? kKeptBytes : 0), !GetParam());
}

TEST_P(InterruptedHeal, BeginsAgainAtAnotherVersion) {
  Interrupt();
  ExpectToHealBySending(2 * kBufferBytes, GetParam(), {Step(8), kQuorum});
}

TEST_P(InterruptedHeal, BeginsAgainWithOtherBuffers) {
  Interrupt();
  for (Replica* replica : {&source_, &joiner_}) {
    ASSERT_OK(replica->registry.AddBuffer("zero", {}, StateKind::kReplicated));
  }
  ExpectToHealBySending(2 * kBufferBytes, GetParam());
}

TEST_P(InterruptedHeal, ReplacesAKeptRangeThatDiffersFromTheSources) {
  Interrupt();
  source_.weights[kChunkBytes / sizeof(int)] = -1;
  ExpectToHealBySending(2 * kBufferBytes, GetParam());
}

TEST_P(InterruptedHeal, SurvivesAnAllocateHookThatClearsItsBuffers) {
  std::vector<int> moments(10, 7);
  std::vector<int> created;
  ASSERT_OK(
      source_.registry.Add("a", {.save = [&] { return State{{{"m", Buffer::Of(moments)}}}; }}));
  const auto allocate = [&](const State& /*incoming*/) {
    created.assign(moments.size(), 0);
    return State{{{"m", Buffer::Of(created)}}};
  };
  ASSERT_OK(joiner_.registry.Add("a", {.save = [] { return State{}; }, .allocate = allocate}));
  const size_t size = Buffer::Of(moments).bytes();
  ASSERT_THAT(Heal(GetParam(), kVersion, kBufferBytes + size), Fails(kPeerLost, "peer"));
  ASSERT_EQ(joiner_.progress.bytes(), size);
  std::ranges::fill(source_.statistics, 5);
  ExpectToHealBySending((2 * kBufferBytes) + (GetParam() ? 0 : size), GetParam());
  EXPECT_EQ(created, moments);
}

TEST_P(InterruptedHeal, GoesOnFromSeveralSources) {
  Interrupt();
  Replica other(5);
  std::ranges::copy(source_.weights, other.weights.begin());
  source_.Serve();
  other.Serve();
  joiner_.weights[0] = -1;
  ASSERT_OK(joiner_.HealFrom({&other, &source_}, false));
  EXPECT_EQ(joiner_.weights, source_.weights);
}

INSTANTIATE_TEST_SUITE_P(, InterruptedHeal, testing::Bool(),
                         [](const auto& staged) { return staged.param ? "Staged" : "InPlace"; });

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

TEST(StateCapture, RunsTheHooksOnceAndCopiesOnlyWhatChangesInAStep) {
  Replica a(1);
  int calls = 0;
  ASSERT_OK(
      a.registry.Add("x", {.save = [&] { return State{.metadata = absl::StrCat(++calls)}; }}));
  StateCapture capture(a.registry);
  const std::vector<StateCapture::Entry> audited = Must(capture.Replicated());
  ASSERT_EQ(audited.size(), 1);
  EXPECT_EQ(audited[0].buffer->buffer.data, a.weights.data());
  const Snapshot served = Must(capture.Whole(kVersion));
  const Snapshot saved = Must(capture.Whole(kVersion));
  EXPECT_EQ(calls, 1);
  EXPECT_NE(served.Buffers()[0].buffer.data, a.statistics.data());
  EXPECT_EQ(served.Buffers()[0].buffer.data, saved.Buffers()[0].buffer.data);
  EXPECT_EQ(served.Buffers()[1].buffer.data, a.weights.data());
  capture.Reset();
  EXPECT_EQ(Must(capture.Whole(kVersion)).pieces.back().state.metadata, "2");
}

TEST(StateCapture, FeedsAJoinerAndACheckpointAtOneStepStart) {
  const test::TempFolder parent;
  const ManagerOptions options = {.checkpoints = {.folder = parent / "saved", .steps = 1}};
  test::Job job(1, options);
  int calls = 0;
  const auto counting_hook = [&] {
    ++calls;
    return State{};
  };
  ASSERT_OK(job[0].RegisterState("x", {.save = counting_hook}));
  test::Pass(job[0]);
  ASSERT_OK(job.Add(options).RegisterState("x", {.save = [] { return State{}; }}));
  job.Run([&](Manager& manager, int i) {
    if (i == 1) return test::Pass(manager);
    ASSERT_OK(manager.AwaitChange());
    do {
      calls = 0;
      ASSERT_OK(manager.StartStep());
      EXPECT_EQ(calls, 1);
      EXPECT_OK(Must(manager.Commit()).reason);
      test::Eventually("a checkpoint", [&] {
        return !Must(checkpoint::Folder(options.checkpoints.folder, {}).List()).empty();
      });
    } while (manager.step().members.size() == 1);
  });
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
  EXPECT_THAT(StateCapture(a.registry).Whole(kVersion).status(),
              Fails(kBadArgument, "metadata exceeds the limit"));
}

}  // namespace
}  // namespace stayline::heal
