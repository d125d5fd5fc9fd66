// The launcher's decisions and bookkeeping. tests/recovery runs the real thing.

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "cli/pipe.h"
#include "cli/restart_policy.h"
#include "cli/run_record.h"

#include "base/clock.h"
#include "events/event_log.h"
#include "tests/support/matchers.h"

namespace stayline::cli {
namespace {

using absl::Milliseconds;
using Kind = Event::Kind;
using testing::HasSubstr;

absl::Time At(int milliseconds) { return absl::FromUnixMillis(milliseconds); }

void Tell(RunRecord& record, Kind kind, const std::string& replicas, int time, int step,
          uint64_t quorum) {
  for (const char letter : replicas) {
    record.OnEvent({kind, At(time), {{letter}}, Step(step), {.counter = quorum}});
  }
}

TEST(Event, HasTheDocumentedForm) {
  const Event event = {Kind::kAbort, At(1500), {"a \"b\""}, Step(3), {2, 255}, 0, "two\nlines"};
  EXPECT_EQ(
      event.ToLine(),
      R"({"time":1.5,"event":"abort","replica":"a \"b\"","step":3,"quorum":"2-00000000000000ff",)"
      R"("participants":0,"reason":"two\\nlines"})"
      "\n");
  EXPECT_EQ(Event::FromLine(event.ToLine())->ToLine(), event.ToLine());
  EXPECT_FALSE(Event::FromLine("{\"event\": 3}").has_value());
  EXPECT_FALSE(Event::FromLine("half a li").has_value());
}

TEST(RunRecord, SparesTheLastHolder) {
  RunRecord record;
  Tell(record, Kind::kQuorum, "ab", 0, 0, 1);
  EXPECT_FALSE(record.CanSpare({"a"}));
  Tell(record, Kind::kCommit, "ab", 10, 0, 1);
  EXPECT_TRUE(record.CanSpare({"a"}));
  record.OnDeath({"b"}, At(15), true);
  Tell(record, Kind::kQuorum, "ab", 20, 1, 2);
  EXPECT_FALSE(record.CanSpare({"a"})) << "b is back, but has not healed";
  EXPECT_TRUE(record.CanSpare({"b"}));
  Tell(record, Kind::kCommit, "ab", 30, 1, 2);
  EXPECT_TRUE(record.CanSpare({"a"}));
}

TEST(RunRecord, GoesOnFromAFewOfTheCommits) {
  RunRecord record;
  Tell(record, Kind::kCommit, "ab", 0, 0, 1);
  Tell(record, Kind::kCommit, "a", 2, 10, 1);
  EXPECT_TRUE(record.CanSpare({"a"}));
  EXPECT_THAT(record.Summary({}), HasSubstr("step time      median 0.2 ms"));
  Tell(record, Kind::kAbort, "b", 2, 10, 1);
  EXPECT_FALSE(record.CanSpare({"a"})) << "the last vote reached only a";
}

TEST(EventLog, TellsTheLauncherSomeCommitsAndAlwaysTheFirstAndLastOfAQuorum) {
  const Pipe pipe = test::Must(Pipe::Open());
  std::vector<std::pair<Kind, int64_t>> heard;
  LineReader reader(pipe.reader.get(), [&](absl::string_view line) {
    const Event event = *Event::FromLine(line);
    heard.emplace_back(event.kind, event.step);
  });
  const absl::Time begun = SteadyNow();
  {
    EventLog log =
        test::Must(EventLog::Open({"a"}, "", absl::StrCat("/proc/self/fd/", pipe.writer.get())));
    for (int step = 0; step < 200; ++step) {
      if (step % 100 == 0) log.Record({.kind = Kind::kQuorum, .step = Step(step)});
      log.Record({.kind = Kind::kCommit, .step = Step(step)});
    }
  }
  const int64_t milliseconds = absl::ToInt64Milliseconds(SteadyNow() - begun);
  reader.Read();
  EXPECT_LE(std::ssize(heard), 6 + milliseconds);
  std::erase_if(heard, [](auto& one) { return one.second % 100 != 0 && one.second % 100 != 99; });
  using testing::Pair;
  EXPECT_THAT(heard, testing::ElementsAre(Pair(Kind::kQuorum, 0), Pair(Kind::kCommit, 0),
                                          Pair(Kind::kCommit, 99), Pair(Kind::kQuorum, 100),
                                          Pair(Kind::kCommit, 100), Pair(Kind::kCommit, 199)));
}

TEST(RunRecord, TimesRecoveryToTheFirstCommitOfALaterQuorum) {
  RunRecord record;
  Tell(record, Kind::kQuorum, "abc", 0, 0, 1);
  Tell(record, Kind::kCommit, "abc", 10, 0, 1);
  record.OnKill({"c"}, At(19));
  Tell(record, Kind::kCommit, "ab", 20, 1, 1);  // Its vote was already out.
  Tell(record, Kind::kAbort, "ab", 30, 2, 1);
  Tell(record, Kind::kCommit, "ab", 44, 2, 2);
  record.OnDeath({"c"}, At(19), true);  // Its process is seen to end only now.
  Tell(record, Kind::kCommit, "abc", 119, 3, 3);
  const std::string summary = record.Summary(absl::Seconds(1));
  EXPECT_THAT(summary, HasSubstr("steps          4\n"));
  EXPECT_THAT(summary, HasSubstr("faults         1 (1 injected)"));
  EXPECT_THAT(summary, HasSubstr("steps retried  1\n"));
  EXPECT_THAT(summary, HasSubstr("step time      median 10.0 ms"));
  EXPECT_THAT(summary, HasSubstr("recovery       median 25.0 ms"));
  EXPECT_THAT(summary, HasSubstr("rejoin         median 100.0 ms"));
}

TEST(RestartPolicy, BacksOffAndGivesUpUnlessTheReplicaGetsFurther) {
  RestartPolicy policy;
  const absl::Duration brief = absl::Seconds(1);
  EXPECT_EQ(policy.OnDeath({}, brief), Milliseconds(200));
  EXPECT_EQ(policy.OnDeath(Step(9), brief), absl::ZeroDuration());
  EXPECT_EQ(policy.OnDeath(Step(3), absl::Hours(1)), absl::ZeroDuration());
  for (const int delay : {200, 400, 800, 1600}) {
    EXPECT_EQ(policy.OnDeath(Step(9), brief), Milliseconds(delay));
  }
  EXPECT_EQ(policy.OnDeath({}, absl::Hours(1)), std::nullopt);
}

TEST(LineReader, KeepsLinesWholeAcrossReads) {
  const Pipe pipe = test::Must(Pipe::Open());
  std::vector<std::string> lines;
  LineReader reader(pipe.reader.get(), [&](absl::string_view line) { lines.emplace_back(line); });
  for (const std::string piece : {"one\nt", "wo\r\n50%\rla", "st"}) {
    ASSERT_EQ(write(pipe.writer.get(), piece.data(), piece.size()), piece.size());
    reader.Read();
  }
  reader.Finish();
  EXPECT_THAT(lines, testing::ElementsAre("one\n", "two\r\n", "50%\r", "last\n"));
}

}  // namespace
}  // namespace stayline::cli
