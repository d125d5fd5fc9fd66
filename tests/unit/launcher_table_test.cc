// How a lighthouse divides `stayline scale` among launchers. tests/recovery runs real ones.

#include "lighthouse/server/launcher_table.h"

#include "absl/strings/str_cat.h"

#include "tests/support/matchers.h"

namespace stayline::lighthouse {
namespace {

class LauncherTableTest : public testing::Test {
 protected:
  static wire::LauncherReport ReportOf(const std::string& name, int replicas) {
    wire::LauncherReport report;
    report.set_job("job");
    report.set_name(name);
    report.set_replicas(replicas);
    report.set_most_replicas(8);
    return report;
  }

  wire::ScaleOrder Send(const wire::LauncherReport& report) {
    return table_.OnReport(report, now_).order();
  }

  protocol::JobStatus job_ = {.name = "job"};
  int statuses_made_ = 0;
  LauncherTable table_{[this](const std::string& /*job*/, absl::Time /*now*/) {
    ++statuses_made_;
    return job_;
  }};
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(LauncherTableTest, RepeatsAnOrderUntilItIsCarriedOutButNotToASuccessor) {
  wire::LauncherReport report = ReportOf("a", 1);
  EXPECT_EQ(Send(report).id(), 0);
  test::Must(table_.Scale("job", 3, now_));
  const wire::ScaleOrder order = Send(report);
  EXPECT_EQ(order.replicas(), 3);
  EXPECT_EQ(Send(report).id(), order.id());
  report.set_last_order(order.id());
  EXPECT_EQ(Send(report).id(), 0);

  test::Must(table_.Scale("job", 2, now_));
  report.set_incarnation(7);
  EXPECT_EQ(Send(report).id(), 0);
}

TEST_F(LauncherTableTest, CountsReplicasWithNoLauncherAndOrdersThatAreOnTheirWay) {
  job_.replicas = {{.name = {"a-0"}}, {.name = {"a-5"}}, {.name = {"a-by-hand"}}};
  Send(ReportOf("a", 4));
  Send(ReportOf("b", 1));
  EXPECT_EQ(test::Must(table_.Scale("job", 8, now_)).before(), 6);
  EXPECT_EQ(Send(ReportOf("b", 1)).replicas(), 3);
  EXPECT_EQ(test::Must(table_.Scale("job", 5, now_)).before(), 8);
  EXPECT_EQ(Send(ReportOf("a", 4)).replicas(), 2);
  EXPECT_EQ(Send(ReportOf("b", 1)).replicas(), 2);
}

TEST_F(LauncherTableTest, DoesNotCountTwiceReplicasThatHaveNamedThemselves) {
  job_.replicas = {{.name = {"mine-0"}}, {.name = {"mine-1"}}};
  Send(ReportOf("a", 2));
  EXPECT_THAT(table_.Scale("job", 3, now_), test::Fails(kBadArgument, "leave the name unset"));
  EXPECT_EQ(Send(ReportOf("a", 2)).id(), 0);
}

TEST_F(LauncherTableTest, AnswersAThousandLaunchersFromAFewStatuses) {
  for (int i = 0; i < 1000; ++i)
    job_.replicas.push_back({.name = {absl::StrCat("task-", i, "-0")}});
  for (int i = 0; i < 1000; ++i) {
    const wire::LauncherReply reply = table_.OnReport(ReportOf(absl::StrCat("task-", i), 1), now_);
    ASSERT_EQ(reply.job().replicas_size(), 1);
    EXPECT_EQ(reply.job().replicas(0).name(), job_.replicas[i].name.text);
    EXPECT_EQ(reply.other_replicas(), 999);
    now_ += absl::Microseconds(500);
  }
  EXPECT_EQ(statuses_made_, 2);
  job_.step = Step(7);
  EXPECT_EQ(table_.OnReport(ReportOf("task-0", 1), now_).job().step(), 7);
}

TEST_F(LauncherTableTest, LeavesOutLaunchersThatAreEndingOrSilent) {
  Send(ReportOf("silent", 1));
  now_ += absl::Minutes(1);
  Send(ReportOf("ending", 0));
  EXPECT_THAT(table_.Scale("job", 2, now_), test::Fails(kBadArgument, "has no `stayline run`"));
  Send(ReportOf("a", 1));
  EXPECT_THAT(table_.Scale("job", 9, now_), test::Fails(kExhausted, "room for 8 replicas"));
  EXPECT_EQ(Send(ReportOf("a", 1)).id(), 0);
}

}  // namespace
}  // namespace stayline::lighthouse
