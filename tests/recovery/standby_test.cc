// Jobs with a list of lighthouses, as real processes.

#include <array>
#include <csignal>

#include "nlohmann/json.hpp"

#include "tests/recovery/cluster.h"
#include "tests/recovery/worker.h"

namespace stayline::test {
namespace {

using testing::HasSubstr;

class Standby : public Cluster {
 protected:
  Standby() {
    for (size_t i = 0; i < lighthouses_.size(); ++i) StartListed(i);
    address_ = addresses_[0] + ", " + addresses_[1] + ",";
  }

  void StartListed(size_t i) {
    const std::vector<std::string> command = {"stayline-lighthouse", "--bind", addresses_[i],
                                              kNobodyIsLate};
    addresses_[i] = lighthouses_[i].emplace(command).AwaitOutput("listening on ");
  }

  // Runs a subcommand of `stayline` on the list, which must succeed.
  std::string Stayline(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), "stayline");
    Process command(arguments, {{"STAYLINE_LIGHTHOUSE", address_}});
    EXPECT_TRUE(command.Wait().ok());
    return command.output();
  }

  // Returns the lighthouse that they use.
  size_t Train(const std::string& replicas) {
    Start(replicas);
    AwaitTraining(replicas);
    const auto status = nlohmann::json::parse(Stayline({"status", "--json"}));
    EXPECT_EQ(status["jobs"].size(), 1);
    return status["jobs"][0]["lighthouse"] == addresses_[0] ? 0 : 1;
  }

  std::array<std::string, 2> addresses_ = {PrivateLoopback() + ":0", PrivateLoopback() + ":0"};
  std::array<std::optional<Process>, 2> lighthouses_;
};

// With the signal that ends or freezes a process.
class StandbyAfter : public Standby, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(, StandbyAfter, testing::Values(SIGKILL, SIGSTOP), [](const auto& test) {
  return test.param == SIGKILL ? "Kill" : "Freeze";
});

TEST_P(StandbyAfter, TheLossOfTheLighthouseCostsNoStep) {
  const size_t used = Train("abc");
  const QuorumId quorum = AwaitTraining("abc").quorum;
  const size_t aborts = events_.All(Event::Kind::kAbort).size();
  lighthouses_[used]->Signal(GetParam());
  lighthouses_[1 - used]->AwaitOutput("took over quorum " + ToString(quorum));
  for (const char replica : {'a', 'b', 'c'}) Replica(replica).AwaitOutput("lighthouse again");
  const std::string status = Stayline({"status"});
  EXPECT_THAT(status, HasSubstr("served by the lighthouse at " + addresses_[1 - used]));
  EXPECT_THAT(status, HasSubstr("cannot reach the lighthouse at " + addresses_[used]));

  // Nor does its return.
  GetParam() == SIGKILL ? StartListed(used) : lighthouses_[used]->Signal(SIGCONT);
  Eventually("it to stand by", [&] {
    return Stayline({"status", "--lighthouse", addresses_[used]})
        .starts_with("job default: standby");
  });
  EXPECT_EQ(AwaitTraining("abc").quorum, quorum);
  EXPECT_EQ(events_.All(Event::Kind::kAbort).size(), aborts);
  FinishAndCheck("abc");
}

TEST_P(StandbyAfter, AReplicaIsLostTogetherWithTheLighthouse) {
  const size_t used = Train("abc");
  lighthouses_[used]->Signal(GetParam());
  Replica('b').Signal(GetParam());
  AwaitTraining("ac");
  lighthouses_[1 - used]->AwaitOutput("formed at step");
  Start("b");
  AwaitTraining("abc");
  EXPECT_THAT(Stayline({"drain", "c"}), HasSubstr("c leaves at its next step boundary"));
  EXPECT_EQ(Replica('c').Wait().code, kExitDrained);
  FinishAndCheck("ab");
  EXPECT_THAT(events_.All(Event::Kind::kRollback), testing::IsEmpty());
}

TEST_P(StandbyAfter, AShardedJobStartsThoughTheFirstOnTheListIsLost) {
  lighthouses_[0]->Signal(GetParam());
  // A name that no resolver sends on.
  Process run(
      {"stayline", "run", "--replicas", "2", "--min_replicas", "2", "--shards", "2", "--lighthouse",
       "no..host:1 " + address_, "--", Program("recovery_worker"), "1000", "50"},
      {{"STAYLINE_INTERFACE", ""}});
  ASSERT_TRUE(run.Wait().ok());
  EXPECT_EQ(run.AwaitOutput("] result "), ReferenceResult(1000, 50));
  lighthouses_[1]->AwaitOutput("finished at step 50");
}

TEST_F(Standby, AReplicaThatReachesOnlyTheStandbyDrawsTheJobThere) {
  const size_t used = Train("ab");
  const std::unique_ptr<Process> c =
      Worker("c", words_, {{"STAYLINE_LIGHTHOUSE", addresses_[1 - used]}});
  AwaitTraining("abc");
  EXPECT_THAT(lighthouses_[1 - used]->AwaitOutput("formed at step"),
              HasSubstr("a, b and c (healing)"));
}

TEST_F(Standby, ALateRestartFindsTheLighthouseThatSawTheFinish) {
  const size_t used = Train("ab");
  FinishAndCheck("ab");
  address_ = addresses_[1 - used] + "," + addresses_[used];
  Start("a");
  EXPECT_TRUE(Replica('a').Wait().ok());
  EXPECT_THAT(Replica('a').output(), HasSubstr("will not train: job 'default' has finished"));
}

TEST_F(Standby, ItSaysWhyEachIsOutOfReach) {
  for (std::optional<Process>& lighthouse : lighthouses_) lighthouse.reset();
  Process status({"stayline", "status", "--lighthouse", address_});
  EXPECT_EQ(status.Wait().code, 1);
  for (const std::string& address : addresses_) {
    EXPECT_THAT(status.output(), HasSubstr(address + ": Connection refused"));
  }
}

}  // namespace
}  // namespace stayline::test
