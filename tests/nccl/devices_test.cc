// Which GPU a group drives, when NCCL is set up, and how much memory staging takes. On the double,
// which has four devices.

#include <barrier>
#include <csignal>
#include <numeric>
#include <ranges>

#include "stayline/stayline.h"
#include "tests/nccl/on_gpus.h"
#include "tests/support/census.h"
#include "tests/support/groups.h"
#include "tests/support/local_lighthouse.h"
#include "tests/support/mirror.h"
#include "tests/support/process.h"

namespace stayline::test {
namespace {

using gpu_double::TakeCensus;
using testing::Each;

constexpr Device kGpu = {Device::Kind::kCuda, 0};

TEST(Devices, AreOneToAGroup) {
  EXPECT_THAT(ProcessGroupWrapper::Create({.kind = BackendKind::kNccl, .device_ids = {4}}),
              Fails(kBadArgument, "there is no GPU 4; this process sees 4"));
  const Gpu::Memory memory = Must(Must(Gpu::Open(1))->Allocate(4));
  const auto on = [&](int index) { return Buffer::OnGpu(index, memory.get(), 4); };
  for (const Base base : {Base::kWrapper, Base::kBaby}) {
    const auto named = MakeGroup(base, {.kind = BackendKind::kNccl, .device_ids = {0}});
    EXPECT_THAT(named->Broadcast(on(1), Rank(0)), Fails(kBadArgument, "this group drives GPU 0"));

    const Groups open(1, Wiring::kSharedMemory, base, {.kind = BackendKind::kNccl});
    open.Configure();
    EXPECT_THAT(open[0].Broadcast(on(0), Rank(0)), Fails(kBadArgument, "its memory is on GPU 1"));
    EXPECT_OK(open[0].Broadcast(on(1), Rank(0)));
    open.Configure();
    EXPECT_THAT(open[0].Broadcast(on(0), Rank(0)), Fails(kBadArgument, "this group drives GPU 1"));
    EXPECT_OK(open[0].status());
  }
}

TEST(Devices, NcclIsSetUpOnceAllRanksKnowTheirs) {
  Groups groups(2, Wiring::kSharedMemory, Base::kWrapper, {.kind = BackendKind::kNccl});
  groups.ranks[0] = MakeGroup(Base::kWrapper, {.kind = BackendKind::kNccl, .device_ids = {0}});
  const int unused_ids = TakeCensus().unused_ids;
  groups.Configure();
  groups.Run([](ProcessGroup& group, int /*rank*/) { EXPECT_OK(group.Barrier()); });
  EXPECT_EQ(TakeCensus().communicators, 0);
  groups.Run([](ProcessGroup& group, int rank) {
    EXPECT_OK(group.AllReduce({.device = {kGpu.kind, rank}}));
  });
  EXPECT_EQ(TakeCensus().communicators, 2);
  groups.Configure();
  Eventually("the aborts", [] { return TakeCensus().communicators == 2; });
  EXPECT_EQ(TakeCensus().unused_ids, unused_ids);
}

TEST(Devices, TwoRanksOnOneAreRefused) {
  const Groups groups(2, Wiring::kTcp, Base::kWrapper,
                      {.kind = BackendKind::kNccl, .device_ids = {1}});
  const ConfigureOptions options = groups.FreshOptions();
  groups.Run([&](ProcessGroup& group, int /*rank*/) {
    EXPECT_THAT(group.Configure(options), Fails(kBadArgument, "are on the same GPU"));
  });
}

TEST(Devices, TheLauncherGivesEachReplicaItsOwn) {
  const auto run = [](const char* replicas) {
    Process launcher(
        {"stayline", "run", "--replicas", replicas, "--", Program("recovery_worker"), "10", "20"},
        {{"WORKER_GPU", "nccl"}});
    const int code = launcher.Wait().code;
    return absl::StrCat(launcher.output(), "status ", code);
  };
  EXPECT_THAT(run("4"), testing::EndsWith("status 0"));
  EXPECT_THAT(
      run("5"),
      testing::AllOf(
          testing::HasSubstr("5 processes, and NCCL needs a GPU for each, but the machine has 4"),
          testing::EndsWith("status 1")));
}

TEST(Devices, RanksWithDifferentBackendsAreTold) {
  Groups groups(2, Wiring::kSharedMemory);
  groups.ranks[1] = MakeGroup(Base::kWrapper, {.kind = BackendKind::kNccl});
  EXPECT_THAT(groups[0].Configure(groups.FreshOptions()),
              Fails(kRanksDisagree, "rank 1: it does not use the host backend"));
  EXPECT_THAT(groups[1].Configure(groups.FreshOptions()), Fails(kRanksDisagree, "not use NCCL"));
}

TEST(Devices, AMessageMustBeOnAGpuAtBothEnds) {
  const Groups groups(2, Wiring::kSharedMemory, Base::kWrapper, {.kind = BackendKind::kNccl});
  groups.Configure();
  const Work send = groups[0].Submit(Operation::Send({.device = kGpu}, Rank(1)));
  EXPECT_THAT(groups[1].Recv({}, Rank(0)), Fails(kRanksDisagree, "sender has float32[0] on a GPU"));
  EXPECT_THAT(send.Wait(), Fails(kPeerLost, "lost rank 1"));

  groups.Configure();
  Operation unwanted = Operation::Send({.device = kGpu}, Rank(1), 5);
  unwanted.timeout = absl::Milliseconds(10);
  EXPECT_THAT(groups[0].Run(unwanted), Fails(kDeadline, "rank 1 never arrived for tag 5"));
}

TEST(Devices, AGroupWithoutPeersComputesOnTheGpu) {
  std::vector<int16_t> values(100, 7);
  const Mirror mirror(Buffer::Of(values));
  Operation doubling = Operation::AllReduce(mirror.twin(), ReduceOp::kPremulSum);
  doubling.scale = 2;
  EXPECT_OK(ProcessGroupDummy::Create()->Run(doubling));
  EXPECT_OK(Must(ProcessGroupWrapper::Create())->Run(doubling));
  mirror.Download();
  EXPECT_THAT(values, Each(28));
}

TEST(Staging, TakesBoundedPinnedMemoryAndSaysWhenThereIsNone) {
  const Groups groups(2, Wiring::kTcp);
  std::array<std::vector<int>, 2> values = {std::vector(8 << 20, 1), std::vector(8 << 20, 1)};
  const std::array mirrors = {Mirror(Buffer::Of(values[0])), Mirror(Buffer::Of(values[1]))};
  const size_t before = TakeCensus().pinned_bytes;
  groups.Configure();
  groups.Run(
      [&](ProcessGroup& group, int rank) { EXPECT_OK(group.AllReduce(mirrors.at(rank).twin())); });
  EXPECT_LE(TakeCensus().pinned_bytes - before, 2 * (2 << 20));
  mirrors[1].Download();
  EXPECT_EQ(std::ranges::count(values[1], 2), values[1].size());

  gpu_double::Stage(gpu_double::Fault::kOutOfMemory);
  const auto baby = Must(ProcessGroupBaby::Create());
  EXPECT_THAT(baby->AllocateBytes(1, kGpu), Fails(kExhausted, "allocating GPU memory"));
  gpu_double::Clear();
}

TEST(Staging, SharedGpuMemoryIsFreedOnceTheChildHasLetGo) {
  const auto baby = Must(ProcessGroupBaby::Create({.kind = BackendKind::kNccl}));
  ASSERT_OK(baby->Configure({.id = "alone", .handles = {baby->handle()}}));
  const size_t before = TakeCensus().device_bytes;
  auto memory = Must(baby->Allocate<float>(1000, kGpu));
  ASSERT_OK(baby->AllReduce(Buffer::OnGpu(0, memory.get(), 1000), ReduceOp::kPremulSum));
  EXPECT_EQ(TakeCensus().device_bytes - before, 2 << 20);  // So there is no window.

  Freeze(baby->child_pid());
  memory.reset();
  EXPECT_GT(TakeCensus().device_bytes, before);
  kill(baby->child_pid(), SIGCONT);
  Eventually("the memory to be freed", [&] { return TakeCensus().device_bytes == before; });
}

// Replica 0 has its state on a GPU. The others heal from it, to a GPU and to the host.
TEST(Healing, MovesStateBetweenAnyDevices) {
  LocalLighthouse lighthouse(3);
  InParallel(3, [&](int replica) {
    std::vector<int> weights(1'000'003, replica == 0 ? 5 : -1);
    std::vector<int> statistics(200'001, replica == 0 ? 6 : -1);
    const std::array mirrors = {Mirror(Buffer::Of(weights)), Mirror(Buffer::Of(statistics))};
    const bool on_gpu = replica < 2;
    const auto manager =
        lighthouse.Join(std::to_string(replica), {.initial_step = Step(replica == 0 ? 9 : 0)});
    ASSERT_OK(manager->RegisterBuffer("weights", on_gpu ? mirrors[0].twin() : Buffer::Of(weights)));
    ASSERT_OK(manager->RegisterBuffer(
        "statistics", on_gpu ? mirrors[1].twin() : Buffer::Of(statistics), StateKind::kCopied));
    EXPECT_THAT(manager->RegisterBuffer("wrong", Buffer::OnGpu(0, weights.data(), 1)),
                Fails(kBadArgument, "on no GPU"));
    EXPECT_EQ(Must(manager->StartStep()).healed, replica > 0);
    ASSERT_OK(manager->Finish());
    for (const Mirror& mirror : mirrors) {
      if (on_gpu) mirror.Download();
    }
    EXPECT_EQ(std::ranges::count(weights, 5), weights.size());
    EXPECT_EQ(std::ranges::count(statistics, 6), statistics.size());
  });
}

// The joiner's group is not told its GPU, but finds it from the state. The audit that follows the
// heal copies nothing to the host either.
TEST(Healing, MovesLargeStateOverNccl) {
  constexpr size_t kCount = (size_t{64} << 20) + 3;
  LocalLighthouse lighthouse(2);
  std::barrier together(2);
  InParallel(2, [&](int replica) {
    std::vector<int> weights(kCount, -1);
    std::vector<int> biases(1000, replica == 0 ? 6 : -1);
    if (replica == 0) std::iota(weights.begin(), weights.end(), 0);
    const std::array mirrors = {Mirror(Buffer::Of(weights), nullptr, replica),
                                Mirror(Buffer::Of(biases), nullptr, replica)};
    const auto manager =
        lighthouse.Join(std::to_string(replica), {.initial_step = Step(replica == 0 ? 9 : 0)},
                        MakeGroup(Base::kWrapper, {.kind = BackendKind::kNccl}));
    EXPECT_OK(manager->RegisterBuffer("weights", mirrors[0].twin()));
    EXPECT_OK(manager->RegisterBuffer("biases", mirrors[1].twin()));
    EXPECT_EQ(Must(manager->StartStep()).healed, replica > 0);
    EXPECT_TRUE(Must(manager->Commit()).committed);
    EXPECT_OK(manager->StartStep());
    EXPECT_TRUE(Must(manager->Commit()).committed);
    EXPECT_LT(TakeCensus().bytes_to_host, 1 << 20);
    together.arrive_and_wait();
    EXPECT_OK(manager->Finish());
    for (const Mirror& mirror : mirrors) mirror.Download();
    EXPECT_TRUE(std::ranges::equal(weights, std::views::iota(0, static_cast<int>(kCount))));
    EXPECT_THAT(biases, Each(6));
  });
}

}  // namespace
}  // namespace stayline::test
