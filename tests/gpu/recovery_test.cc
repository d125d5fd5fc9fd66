// Replicas with their state and gradients on the GPU, which are killed and frozen. Most tests end
// by comparing every survivor's state with that of an undisturbed run.

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

#include "tests/gpu/ranks.h"
#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"

namespace stayline::test {
namespace {

class GpuRecovery : public Cluster, public testing::WithParamInterface<Flavor> {
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    variables_ = SharingOneGpu();
    variables_["WORKER_GROUP"] = Name(GetParam().base);
    variables_["WORKER_GPU"] = GetParam().nccl() ? "nccl" : "host";
    StartLighthouse();
  }

 protected:
  void HangAGpu() {
    // It is also the time for NCCL's set-up, which the double does not need.
    const bool real = !absl::StrContains(Must(Gpu::Open(0))->name(), "test double");
    variables_["WORKER_TIMEOUT"] = real ? "6s" : "2s";
    variables_["STAYLINE_WATCHDOG"] = "500ms";
    StartLighthouse({kUsualPatience});
    Start("abc");
    AwaitTraining("abc");
    Replica('b').Signal(kGpuHangSignal);
    EXPECT_EQ(Replica('b').Wait().code, 1);
    EXPECT_THAT(Replica('b').output(), testing::HasSubstr("b leaves the job: GPU 0 hangs"));
    FinishAndCheck("ac");
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuRecovery, AllFlavors(), NameOfFlavor);

TEST_P(GpuRecovery, Kill) {
  Start("abc");
  AwaitTraining("abc");
  Kill('a');
  AwaitTraining("bc");
  Start("a");
  FinishAndCheck("abc");
}

// The victim freezes before it contributes, so the loss finds the others in their all-reduce.
TEST_P(GpuRecovery, KeepsTheStep) {
  const TempFolder folder;
  variables_["STAYLINE_KEEP_STEPS"] = "1";
  variables_["WORKER_TRACE"] = folder / "trace";
  Start("abc");
  AwaitTraining("abc");
  Replica('b').Signal(kHangSignal);
  Replica('b').AwaitOutput("hanging");
  const size_t aborts = events_.All(Event::Kind::kAbort).size();
  Replica('b').Signal(SIGSTOP);
  AwaitTraining("ac");
  Replica('a').Signal(kStopSignal);
  EXPECT_EQ(Replica('a').AwaitOutput("result "), Replica('c').AwaitOutput("result "));
  EXPECT_EQ(events_.All(Event::Kind::kAbort).size(), aborts);

  const Event kept = events_.All(Event::Kind::kQuorum).back();
  ASSERT_THAT(kept.reason, testing::HasSubstr("keeps the step"));
  uint64_t dealt = 0;
  std::vector<uint64_t> reduced;
  std::ifstream trace(folder / "trace");
  for (std::string line; std::getline(trace, line);) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (words[1] != ToString(kept.quorum) || std::stoll(words[2]) != kept.step) continue;
    if (words[0] == "state") reduced.push_back(std::stoull(words.back()));
    for (size_t i = 4; words[0] == "share" && i < words.size(); ++i) {
      const uint64_t sample = std::stoull(words[i]) + 1;
      dealt += sample * sample * sample;
    }
  }
  EXPECT_THAT(reduced, testing::ElementsAre(dealt, dealt));
}

TEST_P(GpuRecovery, FreezeAndThaw) {
  Start("abc");
  AwaitTraining("abc");
  Replica('b').Signal(SIGSTOP);
  AwaitTraining("ac");
  Replica('b').Signal(SIGCONT);
  FinishAndCheck("abc");
}

TEST_P(GpuRecovery, AHungGpuEndsItsReplicaAndNoOther) { HangAGpu(); }

TEST_P(GpuRecovery, AHungGpuIsFoundWithNoOperationBehindIt) {
  variables_["WORKER_WAITS_EARLY"] = "1";
  HangAGpu();
}

// The first replica dies, so the state that the job ends with has all come through healing.
TEST_P(GpuRecovery, HealsLargeState) {
  words_ = (4 << 20) + 1;
  Start("a");
  AwaitTraining("a");
  Start("b");
  AwaitTraining("ab");
  Start("c");
  AwaitTraining("abc");
  Kill('a');
  FinishAndCheck("bc");
  EXPECT_GE(events_.All(Event::Kind::kHeal).size(), 2);
}

TEST_P(GpuRecovery, TheAuditReadsGpuState) {
  Start("ab");
  AwaitTraining("ab");
  Replica('b').Signal(kCorruptSignal);
  EXPECT_EQ(Replica('a').Wait().code, 1);
  Replica('a').AwaitOutput("'model' has one value on a, another on b");
}

TEST_P(GpuRecovery, ANanOnTheGpuCostsOneRetry) {
  Start("ab");
  AwaitTraining("ab");
  Replica('b').Signal(kNanSignal);
  Replica('a').AwaitOutput("the gradient has a NaN");
  FinishAndCheck("ab");
  EXPECT_EQ(events_.All(Event::Kind::kNonFinite).size(), 2);
}

TEST_P(GpuRecovery, ResumesFromACheckpoint) {
  const TempFolder folder;
  variables_["STAYLINE_CHECKPOINT_DIR"] = folder / "saved";
  words_ = (1 << 17) + 1;
  Start("a");
  AwaitTraining("a");
  Replica('a').Signal(kLeaveSignal);
  ASSERT_EQ(Replica('a').Wait().code, kExitDrained);
  Start("a");
  Replica('a').AwaitOutput("resumed from step");
  FinishAndCheck("a");
}

}  // namespace
}  // namespace stayline::test
