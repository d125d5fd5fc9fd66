// When NCCL's kernels are launched, and what a stream that waits for one means for the step.

#include <cuda.h>

#include "tests/nccl/on_gpus.h"
#include "tests/support/local_lighthouse.h"

namespace stayline::test {
namespace {

using gpu_double::TakeCensus;
using enum gpu_double::Fault;

using Launching = OnTheDouble;

// Rank 0 has a collective of each of two groups before rank 1 comes. If the second group's ranks
// could overtake, their kernels would be ahead of the first's on some devices and not on others.
TEST_F(Launching, FollowsTheOrderOfSubmissionAcrossGroups) {
  gpu_double::Stage(kOneAtATime);
  const Groups outer = NcclGroups(3);
  const Groups inner = NcclGroups(2);
  outer.Configure();
  inner.Configure();
  const std::array first = {Sum(outer[0]), Sum(outer[1])};
  // The wait for another group does not count against their timeout.
  const absl::Duration timeout = absl::Milliseconds(500);
  const std::array second = {Sum(inner[0], {timeout}), Sum(inner[1], {timeout})};
  // An operation on the host shows that the one before it has been compared.
  inner.Run([](ProcessGroup& group, int /*rank*/) { EXPECT_OK(group.Broadcast({}, Rank(0))); });
  EXPECT_THAT(second[0].work.WaitFor(2 * timeout), Fails(kDeadline, "still running"));
  EXPECT_EQ(TakeCensus().nccl_calls, 0);
  const Sum last(outer[2]);
  EXPECT_OK(last.work.Wait());
  for (const Sum& sum : first) EXPECT_OK(sum.work.Wait());
  for (const Sum& sum : second) EXPECT_OK(sum.work.Wait());
}

void SumAlongATree() {
  setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8,9", 1);  // NOLINT(concurrency-mt-unsafe)
  Groups groups = NcclGroups(10);
  groups.Configure();
  for (int i = 0; i < 5; ++i) ExpectSums(groups);
  const Sum stranded(groups[8]);
  groups.ranks.pop_back();
  EXPECT_THAT(stranded.work.Wait(), Fails(kPeerLost, "lost rank"));
  groups.Configure();
  ExpectSums(groups);

  groups.ranks.push_back(
      MakeGroup(Base::kWrapper, {.kind = BackendKind::kNccl, .device_ids = {4}}));
  const ConfigureOptions options = groups.FreshOptions();
  std::atomic<int> named = 0;
  groups.Run([&](ProcessGroup& group, int /*rank*/) {
    const absl::Status status = group.Configure(options);
    EXPECT_FALSE(status.ok());
    named += testing::Value(status, Fails(kBadArgument, "are on the same GPU")) ? 1 : 0;
  });
  EXPECT_GT(named, 0);
}

// In a process of its own, since the driver reads which GPUs there are only once.
TEST_F(Launching, WorksInAGroupThatTalksAlongATree) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((SumAlongATree(), _exit(HasFailure() ? 1 : 0)), testing::ExitedWithCode(0), "");
}

TEST_F(Launching, IsNotHeldUpByAGroupThatHasFailed) {
  const Groups outer = NcclGroups(3);
  const Groups inner = NcclGroups(2);
  outer.Configure();
  inner.Configure();
  const std::array first = {Sum(outer[0]), Sum(outer[1])};
  outer[2].Abort("died");
  ExpectSums(inner);
  for (const Sum& sum : first) EXPECT_THAT(sum.work.Wait(), Fails(kPeerLost, "lost"));
}

TEST_F(Launching, OfALoopWaitsForNoPeer) {
  const Groups groups = NcclGroups(2);
  groups.Configure();
  const auto average = [&](int rank, const Mirror& mirror, size_t count) {
    Operation operation = Operation::AllReduce(mirror.twin().Slice(0, count), ReduceOp::kAvg);
    operation.weight = rank + 1;
    return groups[rank].Submit(operation);
  };
  std::array<std::vector<float>, 2> values = {std::vector(3, 0.0F), std::vector(3, 0.0F)};
  const std::array mirrors = {Mirror(Buffer::Of(values[0]), nullptr, 0),
                              Mirror(Buffer::Of(values[1]), nullptr, 1)};
  const std::array loop = {1, 1, 1, 2, 3, 2, 3};
  groups.Run([&](ProcessGroup& /*group*/, int rank) {
    for (size_t i = 0; i < 3 * loop.size(); ++i) {
      ASSERT_OK(average(rank, mirrors.at(rank), loop.at(i % loop.size())).Wait());
    }
  });
  std::ranges::fill(values[0], 81 * 27);
  mirrors[0].Upload();
  std::vector<Work> works;
  for (const int rank : {0, 1}) {
    for (const int count : loop) {
      ASSERT_OK(works.emplace_back(average(rank, mirrors.at(rank), count)).WaitOnStream(nullptr));
    }
  }
  for (const Work& work : works) ASSERT_OK(work.Wait());
  mirrors[1].Download();
  EXPECT_THAT(values[1], testing::ElementsAre(64, 216, 486));
}

TEST_F(Launching, LetsGoOfStreamOrderedBuffersOnceAStreamWaits) {
  const Groups groups = NcclGroups(2);
  groups.Configure();
  BusyStream busy(0);
  auto ordered = std::make_shared<int>();
  auto plain = std::make_shared<int>();
  const std::array<std::weak_ptr<int>, 2> held = {ordered, plain};
  const std::array sums = {
      Sum(groups[0],
          {.keep_alive = std::move(ordered), .stream_ordered = true, .stream = busy.get()}),
      Sum(groups[1], {.keep_alive = std::move(plain)})};
  ASSERT_OK(sums[1].work.WaitOnStream(nullptr));
  EXPECT_FALSE(held[0].expired());
  ASSERT_OK(sums[0].work.WaitOnStream(nullptr));
  EXPECT_TRUE(held[0].expired());
  EXPECT_FALSE(held[1].expired());
  busy.Open();
  for (const Sum& sum : sums) EXPECT_OK(sum.work.Wait());
  EXPECT_TRUE(held[1].expired());
}

TEST_F(Launching, RefusesACapturedStreamAndDisturbsNoCapture) {
  const Groups groups = NcclGroups(2);
  groups.Configure();
  const Gpu::Stream stream = Must(Must(Gpu::Open(0))->NewStream());
  cuStreamBeginCapture(static_cast<CUstream>(stream.get()), CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_THAT(Sum(groups[0], {.stream = stream.get()}).work.Wait(),
              Fails(kUnsupported, "CUDA graph"));
  ExpectSums(groups);
  CUgraph graph = nullptr;
  cuStreamEndCapture(static_cast<CUstream>(stream.get()), &graph);
}

// As under HSDP: the replica's gradient comes out of a group of its own, which fails with nobody
// dead.
TEST_F(Launching, MakesAnotherGroupsOperationPartOfTheVote) {
  const Groups inner = NcclGroups(2);
  LocalLighthouse lighthouse(1);
  const auto manager = lighthouse.Join("a");
  for (const bool fails : {false, true, false}) {
    inner.Configure();
    ASSERT_OK(manager->StartStep());
    BusyStream busy(0);
    const std::array sums = {Sum(inner[0], {.stream = busy.get()}), Sum(inner[1])};
    ASSERT_OK(sums[0].work.WaitOnStream(nullptr));
    if (fails) inner[1].Abort("its link went down");
    busy.Open();
    const StepOutcome outcome = Must(manager->Commit());
    EXPECT_EQ(outcome.committed, !fails);
    EXPECT_THAT(outcome.reason.message(), testing::HasSubstr(fails ? "another group" : ""));
    for (const Sum& sum : sums) EXPECT_EQ(sum.work.Wait().ok(), !fails);
  }
  EXPECT_OK(manager->Finish());
}

}  // namespace
}  // namespace stayline::test
