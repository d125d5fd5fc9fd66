// The NCCL backend's own logic under faults that only the double can stage. Ranks are threads.

#include <atomic>

#include "base/subscription.h"
#include "device/hang.h"
#include "tests/nccl/on_gpus.h"
#include "tests/support/census.h"
#include "tests/support/local_lighthouse.h"

namespace stayline::test {
namespace {

using gpu_double::Fired;
using gpu_double::Stage;
using gpu_double::TakeCensus;
using testing::AnyOf;
using testing::Each;
using enum gpu_double::Fault;

struct HangCount {
  mutable std::atomic<int> certain = 0;
  Subscription<GpuHang> subscription{
      [this](const GpuHang& hang) { certain += hang.unless ? 0 : 1; }};
};

class NcclFaults : public OnTheDouble {
 protected:
  static void ExpectWorking(const Groups& groups) {
    groups.Configure();
    ExpectSums(groups);
  }

  static void AwaitCommunicators(int count) {
    Eventually("the aborts", [count] { return TakeCensus().communicators == count; });
  }

  void ExpectRecovery() {
    gpu_double::Clear();
    ExpectWorking(groups_);
    EXPECT_EQ(TakeCensus().communicators, 3);
  }

  Groups groups_ = NcclGroups(3);
};

TEST_F(NcclFaults, ResultsThatStayInProgressAreWaitedFor) {
  Stage(kSlowProgress);
  ExpectWorking(groups_);
  EXPECT_EQ(Fired(kSlowProgress), 6);
  EXPECT_EQ(TakeCensus().blocking_communicators, 0);
}

TEST_F(NcclFaults, SetUpHasADeadline) {
  Stage(kInitNeverEnds, 1);
  ConfigureOptions options = groups_.FreshOptions();
  // Long enough for the connections, or the fault would not fire.
  options.timeout = absl::Seconds(1);
  std::atomic<int> timeouts = 0;
  groups_.Run([&](ProcessGroup& group, int /*rank*/) {
    const absl::Status status = group.Configure(options);
    timeouts += testing::Value(status, Fails(kDeadline, "NCCL did not finish")) ? 1 : 0;
    EXPECT_THAT(status.code(), AnyOf(kDeadline, kPeerLost));
  });
  EXPECT_GE(timeouts, 1);
  AwaitCommunicators(0);
  ExpectRecovery();
}

TEST_F(NcclFaults, AbortEndsSetUp) {
  Stage(kInitNeverEnds);
  const std::jthread saboteur([this] {
    Eventually("set-up", [] { return Fired(kInitNeverEnds) == 3; });
    groups_[0].Abort("enough");
  });
  const ConfigureOptions options = groups_.FreshOptions();
  groups_.Run([&](ProcessGroup& group, int rank) {
    EXPECT_THAT(group.Configure(options),
                rank == 0 ? Fails(kAborted, "enough") : Fails(kPeerLost, "lost rank"));
  });
  AwaitCommunicators(0);
}

TEST_F(NcclFaults, ARemoteErrorReachesAllRanks) {
  groups_.Configure();
  Stage(kRemoteError, 1);
  groups_.Run([](ProcessGroup& group, int rank) {
    EXPECT_THAT(Sum(group).work.Wait(), Fails(kPeerLost, rank == 1 ? "NCCL: " : "lost rank"));
    EXPECT_EQ(group.status().code(), kPeerLost);
  });
  EXPECT_EQ(Fired(kRemoteError), 1);
  ExpectRecovery();
}

TEST_F(NcclFaults, AFaultOfThisMachinesIsNoLostPeer) {
  Stage(kInitSystemError, 1);
  const ConfigureOptions options = groups_.FreshOptions();
  groups_.Run([&](ProcessGroup& group, int rank) {
    EXPECT_THAT(group.Configure(options),
                rank == 1 ? Fails(kGpuFailed, "system error") : Fails(kPeerLost, "lost rank"));
  });
  EXPECT_EQ(Fired(kInitSystemError), 1);
  ExpectRecovery();
}

TEST_F(NcclFaults, APeerLostInSetUpIsNoFaultOfThisMachines) {
  Stage(kInitInternalError, 1);
  const std::jthread saboteur([this] {
    Eventually("the error", [] { return Fired(kInitInternalError) == 1; });
    groups_[2].Abort("died");
  });
  const ConfigureOptions options = groups_.FreshOptions();
  groups_.Run([&](ProcessGroup& group, int rank) {
    EXPECT_EQ(group.Configure(options).code(), rank == 2 ? kAborted : kPeerLost);
  });
  ExpectRecovery();
}

TEST_F(NcclFaults, ANetworkThatKeepsFailingIsAFaultOfThisMachines) {
  Stage(kRemoteError, 1);
  for (const absl::StatusCode code : {kPeerLost, kPeerLost, kGpuFailed}) {
    groups_.Configure();
    groups_.Run([code](ProcessGroup& group, int rank) {
      EXPECT_EQ(Sum(group).work.Wait().code(), rank == 1 ? code : kPeerLost);
    });
  }
}

TEST_F(NcclFaults, WorksFailAndTheNextCommunicatorIsBuiltWhileTheAbortRuns) {
  groups_.Configure();
  Stage(kStuckKernel, 0);
  Stage(kAbortLingers);
  const std::array sums = {Sum(groups_[0]), Sum(groups_[1]), Sum(groups_[2])};
  for (const Sum& sum : sums) ASSERT_OK(sum.work.WaitOnStream(nullptr));
  groups_[2].Abort("enough");
  for (const Sum& sum : sums) EXPECT_THAT(sum.work.Wait().code(), AnyOf(kAborted, kPeerLost));
  Eventually("the aborts", [] { return Fired(kAbortLingers) == 3; });
  groups_.Configure();
  EXPECT_EQ(TakeCensus().communicators, 6);
  gpu_double::Clear();
  ExpectSums(groups_);
  EXPECT_EQ(TakeCensus().communicators, 3);
}

TEST_F(NcclFaults, AnAbortThatLingersIsAHangOnlyAtTheTimeout) {
  const HangCount hangs;
  const Groups groups = NcclGroups(2, absl::Milliseconds(50));
  groups.Configure();
  Stage(kAbortLingers, 1);
  ConfigureOptions impatient = groups.FreshOptions();
  impatient.timeout = absl::Seconds(2);
  groups.Run([&](ProcessGroup& group, int /*rank*/) { ASSERT_OK(group.Configure(impatient)); });
  ExpectSums(groups);
  EXPECT_EQ(hangs.certain, 0);
  groups.Configure();
  Eventually("the report", [&] { return hangs.certain > 0; });
}

TEST_F(NcclFaults, WorkThatIsQueuedAheadIsNoHangBeforeTheTimeout) {
  const HangCount hangs;
  const Groups groups = NcclGroups(2, absl::Milliseconds(500));
  groups.Configure();
  BusyStream busy(0);
  const Sum slow(groups[0], {.stream = busy.get()});
  const Sum other(groups[1]);
  ASSERT_OK(slow.work.WaitOnStream(nullptr));
  groups[1].Abort("died");
  EXPECT_THAT(slow.work.WaitFor(absl::Seconds(1)), Fails(kDeadline, "still running"));
  busy.Open();
  EXPECT_THAT(slow.work.Wait(), Fails(kPeerLost, "lost rank 1"));
  EXPECT_THAT(other.work.Wait(), Fails(kAborted, "died"));
  EXPECT_EQ(hangs.certain, 0);
}

TEST_F(NcclFaults, AnOlderDriverCompilesTheKernels) {
  Stage(kOldDriver);
  groups_.Configure();
  groups_.Run([](ProcessGroup& group, int rank) {
    std::vector<float> values(10, static_cast<float>(rank));
    const Mirror mirror(Buffer::Of(values), nullptr, rank);
    ASSERT_OK(group.AllReduce(mirror.twin(), ReduceOp::kAvg));
    mirror.Download();
    EXPECT_THAT(values, Each(1));
  });
  EXPECT_EQ(Fired(kOldDriver), 3);
}

TEST_F(NcclFaults, KernelsThatCannotBeLoadedFailTheSetUp) {
  Stage(kOldDriver);
  Stage(kNoCompiler);
  const Groups alone = NcclGroups(1);
  EXPECT_THAT(alone[0].Configure(alone.FreshOptions()),
              Fails(kGpuFailed, "compiling Stayline's kernels"));
}

TEST_F(NcclFaults, AStuckKernelEndsAtTheDeadline) {
  groups_.Configure();
  Stage(kStuckKernel, 0);
  groups_.Run([](ProcessGroup& group, int rank) {
    const Sum sum(group, {rank == 0 ? absl::Seconds(1) : kPatience});
    EXPECT_THAT(sum.work.Wait(), rank == 0 ? Fails(kDeadline, "never ended on this rank's GPU")
                                           : Fails(kPeerLost, "lost rank"));
  });
  EXPECT_EQ(Fired(kStuckKernel), 1);
  ExpectRecovery();
}

TEST_F(NcclFaults, AnAbortedPeersGarbageIsNoResult) {
  groups_.Configure();
  Stage(kJunkOnAbort, 2);
  groups_.Run([](ProcessGroup& group, int rank) {
    const Sum sum(group);
    Eventually("the kernel", [] { return Fired(kJunkOnAbort) == 1; });
    if (rank == 2) group.Abort("enough");
    EXPECT_THAT(sum.work.Wait(), rank == 2 ? Fails(kAborted, "enough") : Fails(kPeerLost, "lost"));
  });
  ExpectRecovery();
}

TEST_F(NcclFaults, AnAbortThatHangsIsAbandonedAndReported) {
  const Groups groups = NcclGroups(2, absl::Milliseconds(50));
  const HangCount hangs;
  groups.Configure();
  Stage(kStuckKernel);
  Stage(kAbortHangs);
  auto buffers = std::make_shared<int>();
  const std::weak_ptr<int> in_use = buffers;
  const Sum first(groups[0], {.keep_alive = std::move(buffers)});
  const Sum second(groups[1]);
  Eventually("the kernels", [] { return Fired(kStuckKernel) == 2; });
  groups[0].Abort("enough");
  EXPECT_THAT(first.work.Wait(),
              Fails(kGpuFailed, "enough; NCCL's abort has not ended after 50ms"));
  EXPECT_THAT(second.work.Wait(), Fails(kGpuFailed, "is abandoned"));
  EXPECT_EQ(hangs.certain, 2);

  // The group goes on, while the old kernels still have the old buffers.
  groups.Configure();
  groups.Run([](ProcessGroup& group, int /*rank*/) { EXPECT_OK(group.Barrier()); });
  EXPECT_EQ(TakeCensus().communicators, 4);
  EXPECT_FALSE(in_use.expired());
  gpu_double::Clear();
  Eventually("the old ones to end",
             [&] { return in_use.expired() && TakeCensus().communicators == 2; });
  ExpectWorking(groups);
}

TEST_F(NcclFaults, ABabyGroupSurvivesAnAbortThatHangs) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no child is being started meanwhile.
  setenv("GPU_DOUBLE_FAULTS", "kStuckKernel,kAbortHangs", 1);
  Groups groups(0, Wiring::kSharedMemory);
  for (int rank = 0; rank < 2; ++rank) {
    groups.ranks.push_back(Must(ProcessGroupBaby::Create(
        {.kind = BackendKind::kNccl, .device_ids = {rank}}, {.spare = false})));
  }
  unsetenv("GPU_DOUBLE_FAULTS");
  // NOLINTEND(concurrency-mt-unsafe)
  groups.Configure();
  groups.Run([](ProcessGroup& group, int /*rank*/) {
    EXPECT_THAT(Sum(group, {absl::Milliseconds(200)}).work.Wait(),
                AnyOf(Fails(kDeadline, "timed out"), Fails(kPeerLost, "lost rank")));
    EXPECT_TRUE(HasEnded(dynamic_cast<ProcessGroupBaby&>(group).child_pid()));
  });
  ExpectWorking(groups);
}

TEST_F(NcclFaults, ALostDeviceFailsTheGroup) {
  groups_.Configure();
  std::vector<int> values(10);
  const Mirror mirror(Buffer::Of(values));
  Stage(kDeviceLost);
  EXPECT_THAT(groups_[0].AllReduce(mirror.twin()), Fails(kGpuFailed, "CUDA error 214"));
  EXPECT_EQ(groups_[0].status().code(), kGpuFailed);
  EXPECT_THAT(groups_[1].Barrier(), Fails(kPeerLost, "rank 0"));
  ExpectRecovery();
}

TEST_F(NcclFaults, CommitSeesAnErrorThatCameAfterTheLaunch) {
  LocalLighthouse lighthouse(3);
  InParallel(3, [&](int rank) {
    const auto manager = lighthouse.Join(std::to_string(rank), {}, groups_.ranks[rank]);
    std::vector<float> gradient(100);
    const Mirror mirror(Buffer::Of(gradient), nullptr, rank);
    std::vector<bool> committed;
    while (Must(manager->StartStep()).number < 2) {
      if (rank == 1 && committed.size() == 1) Stage(kRemoteError, 1);
      std::ranges::fill(gradient, rank);
      mirror.Upload();
      manager->AllReduce(mirror.twin());
      committed.push_back(Must(manager->Commit()).committed);
      if (rank == 1 && !committed.back()) gpu_double::Clear();
    }
    mirror.Download();
    EXPECT_THAT(committed, testing::ElementsAre(true, false, true));
    EXPECT_THAT(gradient, Each(1));
    EXPECT_OK(manager->Finish());
  });
}

TEST_F(NcclFaults, AbortIsSafeAtAnyMomentAndLeavesNothingBehind) {
  const auto exercise = [](ProcessGroup& group, int rank) {
    std::vector<int16_t> values(2000, 1);
    const Mirror mirror(Buffer::Of(values), nullptr, rank);
    return group.Run(
        Operation::Batch({Operation::AllReduce(mirror.twin().Slice(0, 1000)),
                          Operation::Send(mirror.twin().Slice(1000, 500), Rank((rank + 1) % 3)),
                          Operation::Recv(mirror.twin().Slice(1500, 500), Rank((rank + 2) % 3))}));
  };
  groups_.Configure();
  groups_.Run([&](ProcessGroup& group, int rank) { EXPECT_OK(exercise(group, rank)); });
  const Census process = Census::Take();
  const gpu_double::Census before = TakeCensus();

  for (int round = 0; round < 60; ++round) {
    const ConfigureOptions options = groups_.FreshOptions();
    std::atomic<int> running = 3;
    const std::jthread saboteur([&] {
      absl::SleepFor(absl::Microseconds(10 * round * round));
      for (int victim = round; running > 0; ++victim) {
        groups_[victim % 3].Abort("sabotage");
        absl::SleepFor(absl::Microseconds(500));
      }
    });
    groups_.Run([&](ProcessGroup& group, int rank) {
      absl::Status status = group.Configure(options);
      while (status.ok()) status = exercise(group, rank);
      EXPECT_THAT(status.code(), AnyOf(kAborted, kPeerLost)) << status;
      --running;
    });
  }
  ExpectRecovery();
  ExpectNoMoreThan(process);
  EXPECT_EQ(TakeCensus().device_bytes, before.device_bytes);
  groups_.ranks.clear();
  const gpu_double::Census after = TakeCensus();
  EXPECT_EQ(after.communicators + after.streams, 0);
  EXPECT_LE(after.events, 30);  // A pool keeps as many as were ever in use at once.
}

}  // namespace
}  // namespace stayline::test
