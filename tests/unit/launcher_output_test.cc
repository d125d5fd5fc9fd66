// What the launcher makes of its replicas' output and events. tests/operations has a real terminal.

#include <fstream>

#include "absl/strings/str_cat.h"
#include "cli/event_file.h"
#include "cli/live_view.h"
#include "cli/progress_parser.h"

#include "tests/support/matchers.h"
#include "tests/support/process.h"

namespace stayline::cli {
namespace {

using testing::ElementsAre;

// Its parameter is the number of bytes that come at a time.
class Progress : public testing::TestWithParam<size_t> {
 protected:
  void Feed(absl::string_view bytes) {
    for (size_t at = 0; at < bytes.size(); at += GetParam())
      parser_.Feed(bytes.substr(at, GetParam()));
  }

  std::string shown_;
  ProgressParser parser_{
      {[this](absl::string_view line) { absl::StrAppend(&shown_, line); },
       [this](absl::string_view bar) { absl::StrAppend(&shown_, "bar: ", bar); }}};
};

INSTANTIATE_TEST_SUITE_P(Reads, Progress, testing::Values(1, 4096));

TEST_P(Progress, LinesGoThroughAtOnceAndAsTheyAre) {
  Feed("one\n\n\033[31mred\033[0m\r\nlast");
  EXPECT_EQ(shown_, "one\n\n\033[31mred\033[0m\n");
  EXPECT_THAT(parser_.Bars(), ElementsAre());
  parser_.Finish();
  EXPECT_THAT(shown_, testing::EndsWith("\nlast\n"));
}

TEST_P(Progress, ABarIsShownOnlyAtItsEnd) {
  Feed("\r 0/2 [00:00<?, ?it/s]\r\033[32m 1/2\033[0m [00:01<00:01, 1it/s]  ");
  EXPECT_THAT(parser_.Bars(), ElementsAre(" 1/2 [00:01<00:01, 1it/s]"));
  Feed("\r 2/2 [00:02<00:00, 1it/s, top=[1]]  \ndone\n");
  EXPECT_EQ(shown_, "bar:  2/2 [00:02<00:00, 1it/s, top=[1]]\ndone\n");
}

TEST_P(Progress, NestedBarsStayInTheirRows) {
  Feed(
      "\router 0 [00:00<?]\n\rinner 0 [00:00<?]\033[A\n\rinner 1 [00:01<?]\033[A\router 1 "
      "[00:01<?]");
  EXPECT_THAT(parser_.Bars(), ElementsAre("outer 1 [00:01<?]", "inner 1 [00:01<?]"));
  Feed("\n\r        \033[A\router 2 [00:02<?]\n");
  EXPECT_EQ(shown_, "");
  parser_.ReleaseRows();
  parser_.Finish();
  EXPECT_EQ(shown_, "bar: outer 2 [00:02<?]\n");
}

TEST_P(Progress, NoMessageIsLostWithABar) {
  Feed("\r 1/9 [00:01<00:08]  UserWarning: look [here]\n\r 2/9 [00:02<00:07]");
  Feed("\r                  \rby tqdm.write\n\r 3/9 [00:03<00:06]");
  parser_.Finish();
  EXPECT_EQ(shown_, "UserWarning: look [here]\nby tqdm.write\n");
}

TEST_P(Progress, AMessageWithBracketsIsNoBar) {
  const std::vector<std::string> messages = {"torch.Size([50257, 768]) in wte\n",
                                             "[12:00:00,123] saved\n"};
  for (const std::string& message : messages)
    Feed("\r 1/9 [00:01<00:08]\r                  \r" + message);
  parser_.Finish();
  EXPECT_EQ(shown_, messages[0] + messages[1]);
}

TEST_P(Progress, ACounterOfOnesOwnIsABarToo) {
  Feed("step 1\r");
  EXPECT_THAT(parser_.Bars(), ElementsAre("step 1"));
  Feed("step 2\r\n");
  parser_.Finish();
  EXPECT_EQ(shown_, "step 2\n");
}

TEST(GistOfBar, IsTheSameOnReplicasOfDifferentSpeeds) {
  EXPECT_EQ(GistOfBar("train: 100%|#####| 9/9 [00:10<00:00, 1.1s/it]"),
            GistOfBar("train: 100%|###| 9/9 [00:00<00:00, 1234.5it/s]"));
  EXPECT_NE(GistOfBar("epoch 1: 100%|#| 9/9 [00:10<00:00]"),
            GistOfBar("epoch 2: 100%|#| 9/9 [00:10<00:00]"));
}

TEST(LiveLine, DropsWhatMattersLeastToFit) {
  const LiveFacts facts = {412, 2000, 11.7, 2, 3, 1, 400};
  EXPECT_EQ(
      LiveLine(facts, 100),
      "step 412/2000 | 11.7 steps/s | 2m16s left | 2/3 replicas up | 1 fault | saved step 400");
  EXPECT_EQ(LiveLine(facts, 50), "step 412/2000 | 2m16s left | 2/3 replicas up");
  for (int columns = 1; columns < 100; ++columns)
    EXPECT_LT(LiveLine(facts, columns).size(), columns);
  EXPECT_EQ(LiveLine({5, 100000, 0.125, 1, 1}, 80),
            "step 5/100000 | 8.0 s/step | 9d06h left | 1/1 replicas up");
  EXPECT_EQ(LiveLine({5, 0, 250, 1, 1}, 80), "step 5 | 250 steps/s | 1/1 replicas up");
}

TEST(StepRate, FollowsTheLatestStepsAndStartsAnewAfterARollback) {
  StepRate rate;
  for (int second = 0; second <= 200; ++second) {
    rate.OnStep(second < 100 ? second : (3 * second) - 200, absl::FromUnixSeconds(second));
  }
  EXPECT_EQ(rate.per_second(), 3);
  rate.OnStep(7, absl::FromUnixSeconds(201));
  EXPECT_FALSE(rate.per_second().has_value());
}

TEST(EventFile, KeepsFewOfAMonthsCommitsButTheLastBeforeADeath) {
  constexpr int kSteps = 30 * 24 * 360;
  const test::TempFolder folder;
  EventFile file(folder / "events");
  Event event = {.kind = Event::Kind::kCommit, .replica = {"a"}};
  for (int step = 0; step < kSteps; ++step) {
    event.time = absl::FromUnixSeconds(10 * int64_t{step});
    event.step = Step(step);
    file.Add(event);
  }
  event.kind = Event::Kind::kDeath;
  file.Add(event);
  file.Flush(test::kPatience);
  std::vector<std::string> lines;
  std::ifstream written(folder / "events");
  for (std::string line; std::getline(written, line);) lines.push_back(line);
  ASSERT_THAT(lines.size(), testing::AllOf(testing::Gt(5000), testing::Lt(20000)));
  EXPECT_EQ(Event::FromLine(lines[0])->step, 0);
  EXPECT_EQ(Event::FromLine(lines[lines.size() - 2])->step, kSteps - 1);
}

}  // namespace
}  // namespace stayline::cli
