// G9 in the Manager: each way of ending leaves the state on disk, or in another replica.

#include <filesystem>
#include <fstream>

#include "base/random.h"
#include "checkpoint/folder.h"
#include "checkpoint/run_folder.h"
#include "protocol/save_schedule.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

class LastHolder : public testing::Test {
 protected:
  // The state of each replica is 100 more than its step.
  static void Advance(Job& job, int index, int steps) {
    while (steps > 0) {
      ASSERT_OK(job[index].StartStep());
      if (!Must(job[index].Commit()).committed) continue;
      ++job.state.at(index);
      --steps;
    }
  }
  static void AdvanceAll(Job& job, int steps) {
    job.Run([&](Manager&, int i) { Advance(job, i, steps); });
  }

  // The step at which a restart of the run begins.
  int64_t Restart() {
    ManagerOptions options = options_;
    options.min_replicas = 1;
    options.timeout = kPatience;
    Job job(1, options);
    const int64_t step = Must(job[0].StartStep()).number;
    EXPECT_EQ(job.state[0], 100 + step);
    return step;
  }

  static std::vector<int64_t> StepsIn(const fs::path& folder) {
    std::vector<int64_t> steps;
    for (const Version& version : Must(checkpoint::Folder(folder, {}).List())) {
      steps.push_back(version.step);
    }
    return steps;
  }

  void BreakTheFolder() const {
    fs::remove_all(folder_);
    std::ofstream(folder_) << "in the way";
  }

  const TempFolder parent_;
  const std::string folder_ = parent_ / "saved";
  EventFile events_;
  ManagerOptions options_ = {.run_id = RandomHex(8), .events_path = events_.path()};
  const fs::path run_folder_ =
      checkpoint::RunFolder(checkpoint::StateHome(), "default", options_.run_id);
};

TEST_F(LastHolder, ACancelDoesNotUndoASaveThatHasBegun) {
  std::stop_source cancel;
  options_.cancel = cancel.get_token();
  Job job(1, options_);
  bool ending = false;
  const auto save = [&] {
    if (ending) cancel.request_stop();
    return State{};
  };
  const auto load = [](const std::string&) { return absl::OkStatus(); };
  ASSERT_OK(job[0].RegisterState("cancels", {.save = save, .load = load}));
  Advance(job, 0, 3);
  ending = true;
  EXPECT_OK(job[0].Abandon(absl::InternalError("a bug"), true));
  EXPECT_TRUE(cancel.stop_requested());
  EXPECT_THAT(StepsIn(run_folder_), ElementsAre(3));
}

TEST_F(LastHolder, SavesWithNoFolderGivenAndOnlyItsOwnRunResumes) {
  {
    Job job(3, options_);
    AdvanceAll(job, 4);
    job.Run([&](Manager& manager, int i) {
      manager.Leave();
      Advance(job, i, 1);
      EXPECT_EQ(manager.StartStep().status().code(), kLeft);
    });
  }
  EXPECT_EQ(events_.All(Event::Kind::kCheckpoint).size(), 1);
  EXPECT_EQ(Restart(), 5);
  options_.run_id = "another";
  EXPECT_EQ(Restart(), 0);
}

TEST_F(LastHolder, SavesWhenItStopsWaitingForAQuorum) {
  options_.min_replicas = 2;
  options_.timeout = absl::Seconds(1);
  {
    Job job(2, options_);
    AdvanceAll(job, 3);
    job.Kill(1);
    while (job[0].StartStep().ok()) ASSERT_FALSE(Must(job[0].Commit()).committed);
  }
  EXPECT_EQ(Restart(), 3);
}

TEST_F(LastHolder, GetsThroughItsValidationAloneAndSavesOnlyAfterIt) {
  options_.min_replicas = 2;
  options_.timeout = absl::Seconds(1);
  {
    Job job(2, options_);
    AdvanceAll(job, 3);
    job.Kill(1);
    const int weights = std::exchange(job.state[0], -1);
    do {
      ASSERT_OK(job[0].StartReadOnlyStep());
    } while (!Must(job[0].Commit()).committed);
    EXPECT_THAT(StepsIn(run_folder_), IsEmpty());
    job.state[0] = weights;
    EXPECT_EQ(job[0].StartStep().status().code(), kDeadline);
  }
  EXPECT_EQ(Restart(), 3);
}

TEST_F(LastHolder, SavesBeforeItTakesTheStepThatAnotherHasDiedIn) {
  {
    Job job(2, options_);
    AdvanceAll(job, 3);
    job.Kill(0);
    Advance(job, 1, 1);
  }
  EXPECT_EQ(Restart(), 3);
}

TEST_F(LastHolder, SavesWhenAbandonedInsideAStep) {
  {
    Job job(3, options_);
    AdvanceAll(job, 3);
    job.Run([](Manager& manager, int) {
      ASSERT_OK(manager.StartStep());
      EXPECT_OK(manager.Abandon(absl::InternalError("a bug")));
    });
  }
  EXPECT_EQ(Restart(), 3);
}

TEST_F(LastHolder, DoesNotSaveAStateThatMayBeHalfUpdatedOrSwapped) {
  for (const bool validating : {false, true}) {
    Job job(1, options_);
    Advance(job, 0, 3);
    if (validating) Must(job[0].StartReadOnlyStep());
    EXPECT_OK(job[0].Abandon(absl::InternalError("a bug")));
    EXPECT_THAT(StepsIn(run_folder_), IsEmpty());
  }
}

TEST_F(LastHolder, IsNotOneWhosePeersGoOn) {
  Job job(3, options_);
  AdvanceAll(job, 3);
  job.Run([&](Manager& manager, int i) {
    if (i > 0) return Advance(job, i, 2);
    ASSERT_OK(manager.StartStep());
    EXPECT_OK(manager.Abandon(absl::InternalError("a bug")));
  });
  EXPECT_THAT(StepsIn(run_folder_), IsEmpty());
}

TEST_F(LastHolder, SavesElsewhereIfTheJobsFolderFails) {
  options_.checkpoints.folder = folder_;
  {
    Job job(1, options_);
    Advance(job, 0, 2);
    BreakTheFolder();
    job[0].Leave();
    Advance(job, 0, 1);
    EXPECT_EQ(job[0].StartStep().status().code(), kLeft);
  }
  fs::remove(folder_);
  EXPECT_EQ(Restart(), 3);
}

TEST_F(LastHolder, KeepsTheStateUntilADiskHasRoom) {
  options_.checkpoints = {.folder = folder_, .auto_save = false};
  Job job(1, options_);
  Advance(job, 0, 2);
  BreakTheFolder();
  job[0].Leave();
  Advance(job, 0, 1);
  const int64_t before = job.lighthouse().messages();
  InParallel(2, [&](int i) {
    if (i == 0) {
      EXPECT_EQ(job[0].StartStep().status().code(), kLeft);
      return;
    }
    // A handover, and the report of a failure.
    Eventually("a save to fail", [&] { return job.lighthouse().messages() >= before + 2; });
    fs::remove(folder_);
  });
  EXPECT_THAT(StepsIn(folder_), ElementsAre(3));
}

TEST_F(LastHolder, FailsToFinishIfTheFolderFailsAndSavesThereNextTime) {
  options_.checkpoints.folder = folder_;
  {
    Job job(2, options_);
    AdvanceAll(job, 3);
    BreakTheFolder();
    job.Run([](Manager& manager, int) {
      EXPECT_THAT(manager.Finish(), Fails(kBadArgument, "not saved as asked"));
    });
  }
  fs::remove(folder_);
  Job job(1, options_);
  EXPECT_EQ(Must(job[0].StartStep()).number, 3);
  EXPECT_OK(job[0].Finish());
  EXPECT_THAT(StepsIn(folder_), ElementsAre(3));
}

TEST_F(LastHolder, SavesAndLeadsIfTheLeaderDiesInTheLastSave) {
  options_.checkpoints.folder = folder_;
  std::stop_source death;
  ManagerOptions mortal = options_;
  mortal.cancel = death.get_token();
  Job job(0, {}, 2);
  bool finishing = false;
  ASSERT_OK(job.Add(mortal).RegisterState("x", {.save = [&]() -> absl::StatusOr<State> {
                                            if (!finishing ||
                                                job.lighthouse().StateOf("0") != "saving")
                                              return State();
                                            death.request_stop();
                                            return absl::AbortedError("it dies");
                                          }}));
  ASSERT_OK(job.Add(options_).RegisterState("x", {.save = [] { return State(); }}));
  AdvanceAll(job, 3);
  finishing = true;
  job.Run([](Manager& manager, int i) { EXPECT_EQ(manager.Finish().ok(), i == 1); });
  EXPECT_TRUE(job[1].step().is_leader);
  EXPECT_THAT(StepsIn(folder_), ElementsAre(3));
}

TEST_F(LastHolder, LeavesTheLastSaveToOneThatHasNotChangedItsState) {
  options_.checkpoints.folder = folder_;
  {
    Job job(2, options_);
    AdvanceAll(job, 3);
    job.state[0] = -1;
    job.Run([](Manager& manager, int i) { EXPECT_OK(manager.Finish(i != 0)); });
  }
  EXPECT_EQ(Restart(), 3);
}

TEST_F(LastHolder, SavesAsTheJobDoesThoughItWasGivenNoSettingsAndTheFolderWasDeleted) {
  ManagerOptions asked = options_;
  asked.checkpoints = {.folder = folder_, .steps = 5};
  Job job(0, {}, 2);
  job.Add(options_);
  job.Add(asked);
  AdvanceAll(job, 4);
  fs::remove_all(folder_);
  AdvanceAll(job, 2);
  EXPECT_TRUE(job[0].step().is_leader);
  job.Kill(0);
  EXPECT_THAT(StepsIn(folder_), ElementsAre(5));
}

TEST_F(LastHolder, PrunesNoWholeCheckpointForADamagedOne) {
  options_.checkpoints = {.folder = folder_, .steps = 2};
  const checkpoint::Folder folder(folder_, {});
  // Each run saves once, and ends when that is over.
  const auto run = [&](bool damages) {
    Job job(1, options_);
    Advance(job, 0, 1);
    if (damages) {
      const std::string newest = folder.PathOf(Must(folder.List()).at(0));
      fs::resize_file(newest, fs::file_size(newest) - 1);
    }
    Advance(job, 0, 2);
  };
  for (const bool damages : {false, false, true}) run(damages);
  EXPECT_THAT(StepsIn(folder_), ElementsAre(6, 4, 2));
  run(false);
  EXPECT_THAT(StepsIn(folder_), ElementsAre(8, 6));
}

TEST_F(LastHolder, SaysSoIfADamagedCheckpointTakesTheJobBack) {
  options_.checkpoints = {.folder = folder_, .steps = 2};
  // A run for each save, as one is left out if the one before is still under way.
  for (int run = 0; run < 2; ++run) {
    Job job(1, options_);
    Advance(job, 0, 3);
  }
  const checkpoint::Folder folder(folder_, {});
  fs::resize_file(folder.PathOf(Must(folder.List()).at(0)), 10);
  EXPECT_EQ(Restart(), 2);
  ASSERT_EQ(events_.All(Event::Kind::kRollback).size(), 1);
  EXPECT_THAT(events_.All(Event::Kind::kRollback)[0].reason,
              testing::HasSubstr("from step 4 to step 2"));
}

TEST_F(LastHolder, RunOnceIsRepeatedByASuccessorAndCostsNoWorkIfItFailsOnAll) {
  std::vector<int> runs;
  {
    Job job(3, options_);
    AdvanceAll(job, 2);
    job.Run([&](Manager& manager, int i) {
      EXPECT_OK(RunOnce(manager, "", [&] {
        runs.push_back(i);
        return absl::OkStatus();
      }));
      const absl::Status result = RunOnce(manager, "", [&] {
        runs.push_back(i);
        return absl::InternalError("a typo");
      });
      EXPECT_EQ(result.ok(), i == 2);
      if (!result.ok()) return job.Kill(i);
      EXPECT_THAT(manager.StartStep(), Fails(absl::StatusCode::kInternal, "a typo"));
    });
  }
  EXPECT_THAT(runs, ElementsAre(0, 0, 1, 2));
  EXPECT_EQ(events_.All(Event::Kind::kStop).size(), 1);
  EXPECT_EQ(Restart(), 2);
}

TEST(RunFolder, IsOneSafeNameForEachRun) {
  const fs::path odd = checkpoint::RunFolder("/home", "../a b", "1");
  EXPECT_EQ(odd.parent_path(), "/home/stayline/runs");
  EXPECT_NE(odd, checkpoint::RunFolder("/home", "../a/b", "1"));
  EXPECT_NE(checkpoint::RunFolder("/home", "a-b", "c"), checkpoint::RunFolder("/home", "a", "b-c"));
}

// The minutes at which a leader saves in the first five hours, with a step each minute.
std::vector<int> MinutesOfSaves(const protocol::CheckpointPolicy& policy, absl::Duration cost) {
  protocol::SaveSchedule schedule;
  schedule.OnQuorum(policy, {}, false, absl::UnixEpoch());
  std::vector<int> minutes;
  for (int minute = 1; minute < 300; ++minute) {
    const absl::Time now = absl::UnixEpoch() + absl::Minutes(minute);
    schedule.OnStep({.number = Step(minute), .is_leader = true}, now);
    if (!schedule.due()) continue;
    schedule.set_due(false);
    schedule.OnWritten(cost, now + cost);
    minutes.push_back(minute);
  }
  return minutes;
}

TEST(SaveSchedule, SpendsAtMostAHundredthOnSavesThatNobodyHasAskedFor) {
  EXPECT_EQ(MinutesOfSaves({}, absl::Seconds(1)).size(), 29);
  EXPECT_THAT(MinutesOfSaves({}, absl::Seconds(59)), ElementsAre(10, 110, 210));
  EXPECT_EQ(MinutesOfSaves({.folder = "/saved"}, absl::Seconds(59)).size(), 29);
}

}  // namespace
}  // namespace stayline::test
