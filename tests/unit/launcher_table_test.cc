// How a lighthouse divides `stayline scale` among launchers. tests/recovery runs real ones.

#include "lighthouse/server/launcher_table.h"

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
    return table_.OnReport(report, job_, now_).order();
  }

  LauncherTable table_;
  protocol::JobStatus job_ = {.name = "job"};
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(LauncherTableTest, RepeatsAnOrderUntilItIsCarriedOutButNotToASuccessor) {
  wire::LauncherReport report = ReportOf("a", 1);
  EXPECT_EQ(Send(report).id(), 0);
  test::Must(table_.Scale(3, job_, now_));
  const wire::ScaleOrder order = Send(report);
  EXPECT_EQ(order.replicas(), 3);
  EXPECT_EQ(Send(report).id(), order.id());
  report.set_last_order(order.id());
  EXPECT_EQ(Send(report).id(), 0);

  test::Must(table_.Scale(2, job_, now_));
  report.set_incarnation(7);
  EXPECT_EQ(Send(report).id(), 0);
}

TEST_F(LauncherTableTest, CountsReplicasWithNoLauncherAndOrdersThatAreOnTheirWay) {
  job_.replicas = {{.name = {"a-0"}}, {.name = {"a-5"}}, {.name = {"a-by-hand"}}};
  Send(ReportOf("a", 4));
  Send(ReportOf("b", 1));
  EXPECT_EQ(test::Must(table_.Scale(8, job_, now_)).before(), 6);
  EXPECT_EQ(Send(ReportOf("b", 1)).replicas(), 3);
  EXPECT_EQ(test::Must(table_.Scale(5, job_, now_)).before(), 8);
  EXPECT_EQ(Send(ReportOf("a", 4)).replicas(), 2);
  EXPECT_EQ(Send(ReportOf("b", 1)).replicas(), 2);
}

TEST_F(LauncherTableTest, DoesNotCountTwiceReplicasThatHaveNamedThemselves) {
  job_.replicas = {{.name = {"mine-0"}}, {.name = {"mine-1"}}};
  Send(ReportOf("a", 2));
  EXPECT_THAT(table_.Scale(3, job_, now_), test::Fails(kBadArgument, "leave the name unset"));
  EXPECT_EQ(Send(ReportOf("a", 2)).id(), 0);
}

TEST_F(LauncherTableTest, LeavesOutLaunchersThatAreEndingOrSilent) {
  Send(ReportOf("silent", 1));
  now_ += absl::Minutes(1);
  Send(ReportOf("ending", 0));
  EXPECT_THAT(table_.Scale(2, job_, now_), test::Fails(kBadArgument, "has no `stayline run`"));
  Send(ReportOf("a", 1));
  EXPECT_THAT(table_.Scale(9, job_, now_), test::Fails(kExhausted, "room for 8 replicas"));
  EXPECT_EQ(Send(ReportOf("a", 1)).id(), 0);
}

}  // namespace
}  // namespace stayline::lighthouse
