// The launcher's decisions and bookkeeping. tests/recovery runs the real thing.

#include <unistd.h>

#include <future>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "cli/line_queue.h"
#include "cli/pipe.h"
#include "cli/restart_policy.h"
#include "cli/run_record.h"
#include "cli/summary.h"
#include "cli/tracebacks.h"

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
  EXPECT_THAT(record.Figures(), HasSubstr("step time      median 0.2 ms"));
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
  const std::string summary = record.Figures();
  EXPECT_THAT(summary, HasSubstr("faults         1 (1 injected)"));
  EXPECT_THAT(summary, HasSubstr("steps retried  1\n"));
  EXPECT_THAT(summary, HasSubstr("step time      median 10.0 ms"));
  EXPECT_THAT(summary, HasSubstr("recovery       median 25.0 ms"));
  EXPECT_THAT(summary, HasSubstr("rejoin         median 100.0 ms"));
}

TEST(RunRecord, TimesARecoveryThatIsOverBeforeTheDeathIsSeen) {
  RunRecord record;
  Tell(record, Kind::kQuorum, "abc", 0, 0, 1);
  Tell(record, Kind::kCommit, "abc", 10, 0, 1);
  Tell(record, Kind::kQuorum, "ab", 15, 1, 2);
  Tell(record, Kind::kCommit, "ab", 22, 1, 2);
  Tell(record, Kind::kCommit, "ab", 32, 2, 2);
  record.OnDeath({"c"}, At(90), false);
  EXPECT_THAT(record.Figures(), HasSubstr("recovery       median 12.0 ms"));
}

TEST(Durations, KeepTheirMedianAndTheLongestOverALongRun) {
  Durations times;
  for (int i = 0; i < 1'000'000; ++i)
    times.Add(Milliseconds(i == 777'777 ? 900 : i < 400'000 ? 1 : 5));
  EXPECT_EQ(times.Spread(), "median 5.0 ms, longest 900.0 ms");
}

TEST(RestartPolicy, BacksOffAndGivesUpUnlessTheJobGetsFurther) {
  RestartPolicy policy;
  EXPECT_EQ(policy.OnDeath({}).delay, Milliseconds(200));
  const Death at_nine = {.commits = 9, .step = 9, .job_step = 9};
  EXPECT_EQ(policy.OnDeath(at_nine).delay, absl::ZeroDuration());
  // However long it took to get there again.
  for (const int delay : {200, 400, 800, 1600}) {
    const RestartPolicy::Decision decision = policy.OnDeath(at_nine);
    EXPECT_EQ(decision.delay, Milliseconds(delay));
    EXPECT_FALSE(decision.hopeless);
  }
  EXPECT_TRUE(policy.OnDeath(at_nine).hopeless);
  EXPECT_FALSE(policy.OnDeath({.commits = 1, .step = 10, .job_step = 10}).hopeless);
}

int LivesUntilHopeless(Death death, int steps_a_life) {
  RestartPolicy policy;
  for (int lives = 1; lives < 100; ++lives) {
    death.commits = steps_a_life;
    death.job_step = death.step += steps_a_life;
    if (policy.OnDeath(death).hopeless) return lives;
  }
  return -1;
}

TEST(RestartPolicy, GivesUpSoonerOnABug) {
  const Death bug = {.cause = "NameError", .is_bug = true};
  EXPECT_EQ(LivesUntilHopeless(bug, 0), 2);
  EXPECT_EQ(LivesUntilHopeless(bug, 1), 4);
  EXPECT_EQ(LivesUntilHopeless(bug, 100), -1);
  EXPECT_EQ(LivesUntilHopeless({.cause = "NameError", .is_bug = true, .among_samples = true}, 0),
            5);
  EXPECT_EQ(LivesUntilHopeless({.cause = "OSError"}, 0), 5);
  EXPECT_EQ(LivesUntilHopeless({}, 1), -1) << "kills say nothing of the program";
}

std::string Filtered(TracebackFilter& filter, const std::string& text) {
  std::string shown;
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    shown += absl::StrJoin(filter.OnLine(absl::StrCat(line, "\n")), "");
  }
  return shown;
}

TEST(Tracebacks, ACheckpointThatDoesNotFitIsNotWorthARestart) {
  EXPECT_TRUE(IsTypo("stayline.errors.RanksDisagreeError: cannot resume from saved/step-1.ckpt"));
  EXPECT_FALSE(IsTypo("stayline.errors.RanksDisagreeError: step 3 keeps failing"));
}

TEST(TracebackFilter, FindsAnErrorInColour) {
  ShownTracebacks shown;
  TracebackFilter filter(shown);
  Filtered(filter,
           "Traceback (most recent call last):\n  File \033[35m\"a.py\"\033[0m\n"
           "\033[1;35mNameError\033[0m: \033[35mno x\033[0m\n");
  EXPECT_EQ(filter.error(), "NameError: no x");
}

TEST(TracebackFilter, ShowsEachOnceAndKeepsItsError) {
  const std::string traceback =
      "Traceback (most recent call last):\n  File \"a.py\", line 1\n    x\nNameError: no x\n";
  ShownTracebacks shown;
  TracebackFilter first(shown);
  TracebackFilter second(shown);
  EXPECT_EQ(Filtered(first, "before\n" + traceback + "after\n"),
            "before\n" + traceback + "after\n");
  const std::string of_a_rank = absl::StrReplaceAll("\n" + traceback, {{"\n", "\n[rank1]: "}});
  EXPECT_EQ(Filtered(second, of_a_rank.substr(0, of_a_rank.rfind('['))),
            "NameError: no x (as shown above)\n");
  EXPECT_EQ(second.error(), "NameError: no x");
  const std::string elsewhere = absl::StrReplaceAll(traceback, {{"line 1", "line 2"}});
  EXPECT_EQ(Filtered(second, elsewhere), elsewhere);
  EXPECT_FALSE(MayPass(second.error()));
  EXPECT_TRUE(MayPass("OSError: [Errno 116] Stale file handle"));
  EXPECT_FALSE(MayPass("FileNotFoundError: [Errno 2] No such file or directory"));
}

TEST(LineQueue, NeverWaitsAndKeepsTheNewestLines) {
  std::promise<void> entered;
  std::promise<void> release;
  std::string seen;
  LineQueue queue(1000, "", [&](int, absl::string_view text) {
    if (seen.empty()) {
      entered.set_value();
      release.get_future().wait();
    }
    absl::StrAppend(&seen, text);
  });
  queue.Push(1, "first\n");
  entered.get_future().wait();
  for (int i = 0; i < 10000; ++i) queue.Push(1, absl::StrCat(i, "\n"));
  EXPECT_FALSE(queue.Flush(Milliseconds(1)));
  release.set_value();
  EXPECT_FALSE(queue.Flush(test::kPatience)) << "some lines are missing";
  EXPECT_THAT(seen, testing::MatchesRegex("first\nstayline: 99[0-9]+ lines were not .*\n9999\n"));
}

TEST(Summary, GivesACommandThatAShellReadsBackAsItWas) {
  const Outcome drained = {.drained = true, .steps = 9, .saved_step = 7, .saved_in = "/saved"};
  const RunFacts run = {.arguments = {"stayline", "run", "--resume", "old", "--", "my train",
                                      "it's", "$HOME", "--resume", "mine"},
                        .resumed = true};
  EXPECT_THAT(Summary(drained, run), HasSubstr("steps 7 to 9 are lost"));
  EXPECT_THAT(Summary(drained, run),
              testing::EndsWith(R"(stayline run -- 'my train' 'it'\''s' '$HOME' --resume mine)"
                                "\n"));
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
