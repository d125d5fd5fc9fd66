#include <numeric>
#include <utility>
#include <vector>

#include "heal/capture.h"
#include "heal/restoration.h"
#include "heal/source.h"
#include "tests/nccl/on_gpus.h"
#include "tests/support/job.h"
#include "tests/support/process.h"

namespace stayline::test {
namespace {

TEST(Healing, GoesOnWithWhatHasReachedTheGpu) {
  constexpr size_t kChunks = 20;
  std::vector<int> theirs(kChunks * heal::kChunkBytes / sizeof(int));
  std::iota(theirs.begin(), theirs.end(), 0);
  std::vector<int> own(theirs.size(), -1);
  const Mirror on_source(Buffer::Of(theirs), nullptr, 0);
  const Mirror on_joiner(Buffer::Of(own), nullptr, 1);
  heal::Registry source_state;
  heal::Registry joiner_state;
  ASSERT_OK(source_state.AddBuffer("weights", on_source.twin(), StateKind::kReplicated));
  ASSERT_OK(joiner_state.AddBuffer("weights", on_joiner.twin(), StateKind::kReplicated));
  net::Listener listener = Must(net::Listener::Open({}));
  const heal::Source source(listener, {}, Must(heal::StateCapture(source_state).Whole({})), {},
                            [](const absl::Status& error) { ADD_FAILURE() << error; });

  heal::Progress progress;
  size_t answers = 0;
  heal::PullOptions options = {.sources = {{{"source"}, listener.handle()}},
                               .timeout = kPatience,
                               .on_progress = [&] { ++answers; }};
  const auto pull = [&] {
    return Must(heal::Restoration::FromPeers(joiner_state, options, progress))->Overwrite();
  };
  // Without the Load that would end it, a heal leaves all of its chunks on record.
  ASSERT_OK(pull());
  ASSERT_EQ(std::exchange(answers, 0), kChunks);
  const heal::Request missing = {0, (kChunks - 2) * heal::kChunkBytes, 2 * heal::kChunkBytes};
  progress.Mark(missing, false);
  on_joiner.Download();
  own.back() = -1;
  on_joiner.Upload();

  ASSERT_OK(pull());
  EXPECT_EQ(answers, 2 + 1);  // The missing chunks, and one checksum for the rest.
  on_joiner.Download();
  EXPECT_TRUE(own == theirs);
}

TEST(Saving, ReadsTheGpuWhileTheStepIsOpen) {
  const TempFolder parent;
  const ManagerOptions options = {.checkpoints = {.folder = parent / "saved", .steps = 2}};
  std::vector<int> weights(10 * heal::kChunkBytes / sizeof(int));
  const Mirror on_gpu(Buffer::Of(weights));
  // Each update numbers the weights from the step on. Gives the first step.
  const auto train = [&](int steps) {
    Job job(1, options);
    EXPECT_OK(job[0].RegisterBuffer("weights", on_gpu.twin()));
    const int64_t first = Must(job[0].StartStep()).number;
    for (int step = 1; step <= steps; ++step) {
      Pass(job[0]);
      std::iota(weights.begin(), weights.end(), step);
      on_gpu.Upload();
    }
    return first;
  };
  train(3);
  ASSERT_EQ(train(0), 2);
  on_gpu.Download();
  std::vector<int> expected(weights.size());
  std::iota(expected.begin(), expected.end(), 2);
  EXPECT_TRUE(weights == expected);
}

}  // namespace
}  // namespace stayline::test
