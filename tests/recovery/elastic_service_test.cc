// The example of collectives without state: idle members follow joins, leaves and deaths.

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "tests/recovery/cluster.h"

namespace stayline::test {
namespace {

using ElasticService = Cluster;

TEST_F(ElasticService, MembersComeAndGo) {
  StartLighthouse({"--heartbeat_timeout_ms", "5000"});
  const auto start = [this](const char* name) {
    return std::make_unique<Process>(
        std::vector<std::string>{"elastic_service"},
        Variables{{"STAYLINE_LIGHTHOUSE", address_}, {"STAYLINE_REPLICA", name}});
  };
  const auto a = start("a");
  a->AwaitOutput(absl::StrCat("partitions 0 to 63 among pids ", a->pid(), "\n"));
  const auto b = start("b");
  b->AwaitOutput(absl::StrCat("partitions 32 to 63 among pids ", a->pid(), " ", b->pid(), "\n"));
  const auto c = start("c");
  a->AwaitOutput(
      absl::StrCat("partitions 0 to 21 among pids ", a->pid(), " ", b->pid(), " ", c->pid(), "\n"));

  b->Signal(SIGTERM);
  EXPECT_TRUE(b->Wait().ok());
  for (const Process* member : {a.get(), c.get()}) {
    member->AwaitOutput(absl::StrCat("among pids ", a->pid(), " ", c->pid(), "\n"));
    EXPECT_FALSE(absl::StrContains(member->output(), "will retry"));
  }
  a->Signal(SIGKILL);
  c->AwaitOutput(absl::StrCat("partitions 0 to 63 among pids ", c->pid(), "\n"));
}

}  // namespace
}  // namespace stayline::test
