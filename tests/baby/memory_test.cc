// How a Baby group's child gets at the buffers: in place, or staged.

#include <sys/stat.h>
#include <sys/wait.h>

#include <filesystem>
#include <future>
#include <numeric>

#include "tests/conformance/scenario.h"
#include "tests/support/census.h"
#include "tests/support/groups.h"
#include "wrappers/baby/packer.h"

namespace stayline::test {
namespace {

ProcessGroupBaby& AsBaby(ProcessGroup& group) { return dynamic_cast<ProcessGroupBaby&>(group); }

// The pages that all of this process's shared files hold.
size_t SharedBytes() {
  size_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    struct stat facts = {};
    if (std::filesystem::read_symlink(entry, closed).string().starts_with("/memfd:stayline") &&
        stat(entry.path().c_str(), &facts) == 0) {
      bytes += facts.st_blocks * 512;
    }
  }
  return bytes;
}

// Rank 0 stages its buffers, rank 1 has them in shared memory, and rank 2 is no Baby at all.
TEST(BabyMemory, RanksNeedNotAgreeOnStaging) {
  Groups groups(3, Wiring::kMixed, Base::kBaby);
  groups.ranks[2] = Must(ProcessGroupWrapper::Create());
  groups.Configure();
  for (const Case& one : kCases) {
    for (const size_t count : {5, 280'001}) {
      const Scenario scenario({one.kind, one.layout, 3, count, {}, ReduceOp::kAvg, count == 5});
      groups.Run([&](ProcessGroup& group, int rank) {
        Scenario::Attempt attempt = scenario.Prepare(rank);
        std::vector<std::pair<MutableBytes, std::shared_ptr<std::byte[]>>> moved;
        attempt.Relocate([&](MutableBytes region) {
          if (rank != 1) return Buffer::Of(region);
          moved.emplace_back(region, Must(AsBaby(group).Allocate<std::byte>(region.size())));
          std::ranges::copy(region, moved.back().second.get());
          return Buffer::Of(moved.back().second.get(), region.size());
        });
        std::vector<Work> works;
        for (const Operation& operation : attempt.operations)
          works.push_back(group.Submit(operation));
        for (const Work& work : works) ASSERT_OK(work.Wait());
        for (const auto& [region, copy] : moved)
          std::copy_n(copy.get(), region.size(), region.begin());
        EXPECT_TRUE(attempt.IsRight()) << one.name << " of " << count << " on rank " << rank;
      });
    }
  }
}

TEST(BabyMemory, EachOperationSeesTheResultOfTheOneBefore) {
  const Groups groups(2, Wiring::kSharedMemory, Base::kBaby);
  groups.Configure();
  groups.Run([](ProcessGroup& group, int /*rank*/) {
    const auto memory = Must(AsBaby(group).Allocate<int>(1));
    int own = 1;
    const Buffer shared = Buffer::Of(memory.get(), 1);
    const Buffer staged = Buffer::Of(&own, 1);
    for (int round = 0; round < 200; ++round) {
      own = 1;
      ASSERT_OK(group.Run(
          Operation::Batch({Operation::AllReduce(staged, round % 2 == 0 ? staged : shared),
                            Operation::AllReduce(round % 2 == 0 ? staged : shared, shared),
                            Operation::AllReduce(shared), Operation::AllReduce(shared, staged),
                            Operation::AllReduce(staged)})));
      ASSERT_EQ(own, 32);
    }
  });
}

// The sum's result waits in the window while the thread that would deliver it is held up. The
// broadcast has nothing to fetch, and must still not be received on top of it.
TEST(BabyMemory, AnOperationWithoutInputsWaitsForTheWindow) {
  Groups groups(2, Wiring::kSharedMemory, Base::kBaby);
  groups.ranks[0] = Must(ProcessGroupWrapper::Create());
  groups.Configure();
  int note = 0;
  std::promise<void> held;
  std::promise<void> released;
  groups[1].Submit(Operation::Recv(Buffer::Of(&note, 1), Rank(0))).OnDone([&](const auto&) {
    held.set_value();
    released.get_future().wait();
  });
  int sent = 1;
  ASSERT_OK(groups[0].Send(Buffer::Of(&sent, 1), Rank(1)));
  held.get_future().wait();

  std::array sums = {1, 2};
  std::array news = {7, 0};
  const auto both = [&](int rank) {
    return groups[rank].Submit(
        Operation::Batch({Operation::AllReduce(Buffer::Of(&sums.at(rank), 1)),
                          Operation::Broadcast(Buffer::Of(&news.at(rank), 1), Rank(0))}));
  };
  const Work baby = both(1);
  const Work root = both(0);
  EXPECT_EQ(root.WaitFor(absl::Milliseconds(200)).code(), kDeadline);
  released.set_value();
  EXPECT_OK(root.Wait());
  EXPECT_OK(baby.Wait());
  EXPECT_THAT(sums, testing::Each(3));
  EXPECT_THAT(news, testing::Each(7));
}

TEST(BabyMemory, AForkThatFreesItsCopyHarmsNothing) {
  const auto group = Must(ProcessGroupBaby::Create());
  ASSERT_OK(group->Configure({"alone", {group->handle()}}));
  auto memory = Must(group->Allocate<int>(1));
  memory[0] = 7;
  ASSERT_OK(group->AllReduce(Buffer::Of(memory.get(), 1)));
  const pid_t copy = fork();
  if (copy == 0) {
    memory.reset();
    _exit(0);
  }
  ASSERT_EQ(waitpid(copy, nullptr, 0), copy);
  for (int i = 0; i < 2; ++i) EXPECT_OK(group->AllReduce(Buffer::Of(memory.get(), 1)));
  EXPECT_EQ(memory[0], 7);
}

TEST(BabyMemory, StagingIsBoundedAndSharedMemoryNeedsNone) {
  static constexpr size_t kCount = 16 << 20;
  const Groups groups(2, Wiring::kTcp, Base::kBaby);
  groups.Configure();
  const std::array shared = {Must(AsBaby(groups[0]).Allocate<int>(kCount)),
                             Must(AsBaby(groups[1]).Allocate<int>(kCount))};
  for (const auto& memory : shared) std::fill_n(memory.get(), kCount, 1);
  const size_t before = SharedBytes();
  groups.Run([&](ProcessGroup& group, int rank) {
    EXPECT_OK(group.AllReduce(Buffer::Of(shared.at(rank).get(), kCount)));
    EXPECT_EQ(std::count(shared.at(rank).get(), shared.at(rank).get() + kCount, 2), kCount);
  });
  EXPECT_EQ(SharedBytes(), before);

  groups.Run([](ProcessGroup& group, int /*rank*/) {
    std::vector<int> values(kCount, 1);
    EXPECT_OK(group.AllReduce(Buffer::Of(values)));
    EXPECT_EQ(std::ranges::count(values, 2), kCount);
  });
  EXPECT_GT(SharedBytes(), before);
  EXPECT_LE(SharedBytes(), before + (2 * (2 << 20)));
}

TEST(BabyMemory, IsGivenBackAndOutlivesItsGroup) {
  auto group = Must(ProcessGroupBaby::Create());
  ASSERT_OK(group->Configure({"alone", {group->handle()}}));
  const size_t bytes = SharedBytes();
  const int mappings = Census::Take(group->child_pid()).shared_mappings;
  for (int i = 0; i < 100; ++i) {
    const auto memory = Must(group->Allocate<int>(10'000));
    std::iota(memory.get(), memory.get() + 10'000, 0);
    ASSERT_OK(group->AllReduce(Buffer::Of(memory.get(), 10'000)));
  }
  Eventually("the memory to go", [&] {
    return SharedBytes() == bytes && Census::Take(group->child_pid()).shared_mappings == mappings;
  });

  EXPECT_THAT(group->Allocate<double>(SIZE_MAX / 2), Fails(kExhausted, "more than there is"));
  EXPECT_OK(group->Allocate<int>(0));
  const auto kept = Must(group->Allocate<int>(1));
  kept[0] = 7;
  group.reset();
  EXPECT_EQ(kept[0], 7);
}

TEST(BabyMemory, AChildCannotReachBeyondTheOperation) {
  const auto arena = Must(baby::Arena::Create());
  baby::Packer packer(*arena, BackendKind::kHost);
  std::array<char, 30> memory = {};
  Task task = {Operation::Barrier()};
  task.operands = {{Buffer::Of(memory).Slice(0, 10)}, {Buffer::Of(memory).Slice(10, 10)}};
  wire::baby::Run run;
  const baby::PackedOperands packed = Must(packer.Pack(task, false, run));
  const auto deliver = [&](size_t start, uint64_t bytes, uint64_t offset = 0) {
    wire::baby::CopyRequest copy_request;
    wire::baby::CopyRequest::CopyOp& copy = *copy_request.add_copies();
    copy.set_deliver(true);
    copy.set_far(reinterpret_cast<uintptr_t>(&memory.at(start)));
    copy.set_bytes(bytes);
    copy.set_offset(offset);
    return baby::RunCopies(copy_request, task.operands, packed).code();
  };
  EXPECT_EQ(deliver(10, 10), absl::StatusCode::kOk);
  EXPECT_EQ(deliver(0, 10), kCorrupt);
  EXPECT_EQ(deliver(11, 10), kCorrupt);
  EXPECT_EQ(deliver(11, UINT64_MAX), kCorrupt);
  EXPECT_EQ(deliver(10, 10, (2 << 20) - 9), kCorrupt);
}

}  // namespace
}  // namespace stayline::test
