#include "checkpoint/snapshot_store.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "base/memory_limit.h"
#include "manager/snapshotter.h"
#include "tests/support/lower_limit.h"
#include "tests/support/matchers.h"
#include "tests/support/process.h"

namespace stayline::test {
namespace {

using checkpoint::SnapshotStore;
using testing::ElementsAre;

constexpr uint64_t kMib = 1 << 20;

class MemoryTier : public testing::Test {
 protected:
  static SnapshotStore::Label LabelAt(int step, uint64_t job = 1) {
    return {.job = job, .version = {Step(step), {1, 1}}, .folder = "/saved"};
  }

  // Each byte is its step.
  absl::StatusOr<SnapshotStore::Snapshot> Fill(int step, uint64_t job = 1) {
    auto claimed = replicas_.Claim(LabelAt(step, job), kMib, [this] { return available_; });
    if (claimed.ok()) {
      EXPECT_OK(claimed->bytes.Write(0, BytesOf(std::string(kMib, static_cast<char>(step)))));
    }
    return claimed;
  }
  void Keep(int step, uint64_t job = 1) { ASSERT_OK(replicas_.Seal(Must(Fill(step, job)))); }

  // Of the snapshots that are whole.
  std::vector<int64_t> Steps() const {
    std::vector<int64_t> steps;
    for (const SnapshotStore::Label& label : launchers_.List(0)) {
      std::string bytes(kMib, '\0');
      EXPECT_OK(Must(launchers_.Open(label)).bytes.Read(0, MutableBytesOf(bytes)));
      EXPECT_TRUE(bytes == std::string(kMib, static_cast<char>(label.version.step.value())));
      steps.push_back(label.version.step);
    }
    return steps;
  }

  uint64_t MibHeld() const {
    struct stat facts = {};
    stat(launchers_.path().c_str(), &facts);
    return facts.st_blocks * S_BLKSIZE / kMib;
  }

  const SnapshotStore launchers_ = Must(SnapshotStore::Create());
  const SnapshotStore replicas_ = Must(SnapshotStore::Attach(launchers_.path()));
  uint64_t available_ = 100 * kMib;
};

TEST_F(MemoryTier, APairTakesTurnsAndOneThatIsNotSealedLeavesTheNewestWhole) {
  for (int step = 1; step <= 5; ++step) Keep(step);
  EXPECT_THAT(Steps(), ElementsAre(5, 4));
  for (int step = 6; step <= 8; ++step) ASSERT_OK(Fill(step));
  EXPECT_THAT(Steps(), ElementsAre(5));
  EXPECT_THAT(launchers_.Open(LabelAt(8)), Fails(kAborted, "missing"));
  EXPECT_EQ(MibHeld(), 2);
}

TEST_F(MemoryTier, OneThatIsInUseIsNotOverwrittenAndItsMemoryIsFreedLater) {
  Keep(1);
  {
    const SnapshotStore::Snapshot being_written = Must(launchers_.Open(LabelAt(1)));
    for (int step = 2; step <= 6; ++step) Keep(step);
    EXPECT_THAT(Steps(), ElementsAre(6, 5, 1));
  }
  Keep(7);
  EXPECT_THAT(Steps(), ElementsAre(7, 6));
  EXPECT_EQ(MibHeld(), 2);
}

TEST_F(MemoryTier, TakesAtMostAQuarterOfTheMemory) {
  available_ = 7 * kMib;
  EXPECT_THAT(Fill(1), Fails(kExhausted, "they would take 2 MiB"));
  EXPECT_EQ(MibHeld(), 0);
  available_ = 9 * kMib;
  Keep(1);
  available_ -= kMib;
  Keep(2);
  available_ = 0;  // What it has, it keeps using.
  Keep(3);
  EXPECT_THAT(Steps(), ElementsAre(3, 2));
}

TEST_F(MemoryTier, KeepsJobsApartAndGivesBackTheMemoryOfOneThatHasFinished) {
  Keep(1, 1);
  Keep(2, 2);
  EXPECT_THAT(launchers_.Open(LabelAt(2, 1)), Fails(kAborted, "missing"));
  replicas_.Clear(2);
  EXPECT_THAT(Steps(), ElementsAre(1));
  EXPECT_EQ(MibHeld(), 1);
}

TEST_F(MemoryTier, IsNotUsedUnderALimitOnFilesNorThroughAPathToSomethingElse) {
  EXPECT_THAT(SnapshotStore::Attach("/proc/self/exe"), Fails(kCorrupt, "another file"));
  const auto limit = LowerLimit(RLIMIT_FSIZE, 1 << 30);
  EXPECT_THAT(SnapshotStore::Create(), Fails(kExhausted, "limited"));
  EXPECT_THAT(SnapshotStore::Attach(launchers_.path()), Fails(kExhausted, "limited"));
}

TEST(AvailableMemory, IsTheLeastOfTheMachineAndAllCgroupsAbove) {
  const TempFolder root;
  const auto write = [&root](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  write("proc/meminfo", "MemTotal: 99 kB\nMemFree: 1 kB\nMemAvailable:   8 kB\n");
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(AvailableMemory(root / ""), 8192);
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "4000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 300\nactive_file 200\n");
  EXPECT_EQ(AvailableMemory(root / ""), 1500);
  // In a container, the mount's root is the process's own cgroup.
  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "600\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 20\n");
  EXPECT_EQ(AvailableMemory(root / ""), 120);
}

// The steps, of 50 ms each, that have a snapshot. `cost` is by the snapshot's number.
std::vector<int> StepsWithSnapshots(int steps, uint64_t bytes,
                                    const std::function<absl::Duration(size_t)>& cost) {
  SnapshotBudget budget;
  std::vector<int> found;
  bool wanted = false;
  for (int step = 0; step < steps; ++step) {
    const bool taken = wanted && budget.Affords(bytes);
    wanted = budget.Earn(absl::Milliseconds(50), taken);
    if (!taken) continue;
    budget.Spend(cost(found.size()));
    found.push_back(step);
  }
  return found;
}

TEST(SnapshotBudget, SpendsUnderAHundredthFromTheFirstStepOn) {
  const auto fixed = [](double ms) { return [ms](size_t) { return absl::Milliseconds(ms); }; };
  EXPECT_GE(StepsWithSnapshots(100, 1000, fixed(0.1)).size(), 98);
  EXPECT_THAT(StepsWithSnapshots(1000, kMib, fixed(1)).size(),
              testing::AllOf(testing::Ge(330), testing::Le(400)));
  EXPECT_THAT(StepsWithSnapshots(2000, 1024 * kMib, fixed(1000)), testing::IsEmpty());
  EXPECT_THAT(StepsWithSnapshots(20000, 1024 * kMib, fixed(200)).size(),
              testing::AllOf(testing::Ge(34), testing::Le(40)));
}

TEST(SnapshotBudget, OneThatWasHeldUpLeavesNoLongGap) {
  const std::vector<int> steps = StepsWithSnapshots(
      100, 1000, [](size_t number) { return absl::Milliseconds(number == 9 ? 100 : 0.5); });
  EXPECT_LE(steps.at(10) - steps.at(9), 4);
}

TEST(SnapshotBudget, NorDoesTheFirst) {
  const std::vector<int> steps = StepsWithSnapshots(
      100, 1000, [](size_t number) { return absl::Milliseconds(number == 0 ? 1000 : 0.5); });
  EXPECT_LE(steps.at(1) - steps.at(0), 60);
}

}  // namespace
}  // namespace stayline::test
