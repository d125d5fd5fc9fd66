// The example gives the model of an undisturbed run, however often its replicas are killed.

#include <cstring>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_split.h"
#include "nlohmann/json.hpp"

#include "examples/fashion_mnist/trainer.h"
#include "stayline/process_group_wrapper.h"
#include "tests/support/event_file.h"
#include "tests/support/local_lighthouse.h"
#include "tests/support/threads.h"
#include "wrappers/forwarding.h"

namespace stayline::test {
namespace {

constexpr int kSteps = 200;

// The test that a correct run passes and a wrong one fails.
bool SameModel(double loss, double undisturbed) { return std::abs(loss / undisturbed - 1) <= 1e-9; }

// The last line of each replica that has one.
std::vector<nlohmann::json> Launch(std::vector<std::string> flags, const std::string& min_step_ms,
                                   const EventFile& events) {
  flags.insert(flags.begin(), {"stayline", "run"});
  flags.insert(flags.end(), {"--", Program("fashion_mnist"), "--float64", "--steps",
                             std::to_string(kSteps), "--min_step_ms", min_step_ms});
  Process run(flags, {{"STAYLINE_EVENTS", events.path()}});
  EXPECT_TRUE(run.Wait().ok());
  std::vector<nlohmann::json> results;
  for (const absl::string_view line : absl::StrSplit(run.output(), '\n')) {
    if (const size_t start = line.find("] {"); start != absl::string_view::npos) {
      results.push_back(nlohmann::json::parse(line.substr(start + 1)));
    }
  }
  return results;
}

double UndisturbedLoss() {
  return Launch({"--replicas", "1"}, "0", EventFile()).at(0)["test_loss"];
}

TEST(FashionMnist, KillsDoNotChangeTheModel) {
  EventFile events;
  const std::vector<nlohmann::json> results =
      Launch({"--replicas", "3", "--kill_every", "700ms", "--max_kills", "5"}, "30", events);
  ASSERT_THAT(results, Not(testing::IsEmpty()));  // One that is restarted too late prints none.
  EXPECT_THAT(results, testing::Each(results[0]));
  EXPECT_EQ(results[0]["step"], kSteps);
  EXPECT_PRED2(SameModel, results[0]["test_loss"], UndisturbedLoss());

  EXPECT_THAT(
      events.All(Event::Kind::kQuorum),
      testing::Contains(testing::Field(&Event::reason, testing::HasSubstr("keeps the step"))));
  EXPECT_GT(events.All(Event::Kind::kHeal).back().step, 0);
}

// A group that loses one of this replica's gradients on the way.
class LossyGroup final : public Forwarding<ProcessGroup> {
 public:
  explicit LossyGroup(int lost_step)
      : Forwarding(Must(ProcessGroupWrapper::Create())), steps_to_go_(lost_step) {}

  Work Submit(Operation operation) override {
    const bool gradient = operation.input.count > 1000;
    if (gradient && steps_to_go_-- == 0) {
      std::memset(operation.input.data, 0, operation.input.bytes());
    }
    return Forwarding::Submit(std::move(operation));
  }

 private:
  int steps_to_go_;
};

TEST(FashionMnist, DroppingOneShareForOneStepDoes) {
  const fashion_mnist::Dataset data =
      Must(fashion_mnist::LoadDataset(fashion_mnist::kDefaultFolder));
  const auto loss_when_dropping = [&](int lost_step) {
    LocalLighthouse lighthouse(3);
    std::array<double, 3> losses = {};
    InParallel(3, [&](int i) {
      const auto manager = lighthouse.Join(std::to_string(i), {},
                                           std::make_shared<LossyGroup>(i == 1 ? lost_step : -1));
      losses[i] = Must(Train(*manager, data, {.steps = kSteps, .float64 = true})).test_loss;
    });
    return losses[0];
  };
  const double undisturbed = UndisturbedLoss();
  EXPECT_PRED2(SameModel, loss_when_dropping(-1), undisturbed);
  EXPECT_FALSE(SameModel(loss_when_dropping(kSteps / 2), undisturbed));
}

TEST(FashionMnist, ADamagedFileIsNamed) {
  namespace fs = std::filesystem;
  const TempFolder folder;
  fs::copy(fashion_mnist::kDefaultFolder, folder / "");
  const std::string labels = folder / "train-labels-idx1-ubyte.gz";
  fs::resize_file(labels, fs::file_size(labels) - 100);
  EXPECT_THAT(fashion_mnist::LoadDataset(folder / ".").status(),
              Fails(kCorrupt, "train-labels-idx1-ubyte.gz is cut short"));
  std::ofstream(labels) << "<html>Not found</html>";
  EXPECT_THAT(fashion_mnist::LoadDataset(folder / ".").status(),
              Fails(kCorrupt, "is not the IDX file"));
}

}  // namespace
}  // namespace stayline::test
