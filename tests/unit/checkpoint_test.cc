#include <filesystem>
#include <fstream>
#include <latch>
#include <set>
#include <sstream>

#include "checkpoint/folder.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"
#include "tests/support/lower_limit.h"
#include "tests/support/stalled_disk.h"

namespace stayline::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

std::string Contents(const std::string& path) {
  return (std::stringstream() << std::ifstream(path).rdbuf()).str();
}

class Checkpoints : public testing::Test {
 protected:
  // Trains one replica up to `steps`, and lets it die. Its state is 100 more than its step.
  void Train(int steps) {
    Job job(1, options_);
    while (Must(job[0].StartStep()).number < steps) {
      ASSERT_TRUE(Must(job[0].Commit()).committed);
      ++job.state[0];
    }
  }

  // Returns once the file of that step is there.
  void AwaitFile(int step) const {
    Eventually("the checkpoint", [&] {
      return std::ranges::count(Must(checkpoint::Folder(folder_, {}).List()), step,
                                &Version::step) > 0;
    });
  }

  absl::StatusOr<int64_t> Resume(int replicas = 1) {
    Job job(replicas, options_);
    std::vector<absl::StatusOr<StepInfo>> steps(replicas);
    job.Run([&](Manager& manager, int i) {
      while ((steps[i] = manager.StartStep()).ok() && !Must(manager.Commit()).committed) {
      }
    });
    if (!steps[0].ok()) return steps[0].status();
    EXPECT_EQ(job.state[replicas - 1], 100 + steps[0]->number);
    return steps[0]->number;
  }

  std::vector<std::string> Files() const {
    const std::set<fs::path> paths(fs::directory_iterator(folder_), {});
    return {paths.begin(), paths.end()};
  }

  const TempFolder parent_;
  const std::string folder_ = parent_ / "new/folder";
  EventFile events_;
  ManagerOptions options_ = {.events_path = events_.path(),
                             .checkpoints = {.folder = folder_, .steps = 3}};
};

TEST_F(Checkpoints, TheLeaderSavesAndKeepsTheNewestAndAllResume) {
  fs::create_directories(folder_);
  std::ofstream(folder_ + "/notes.txt") << "mine";
  for (const int steps : {4, 7, 10}) Train(steps);
  EXPECT_THAT(Files(), ElementsAre(folder_ + "/notes.txt", testing::HasSubstr("step-0000000006-"),
                                   testing::HasSubstr("step-0000000009-")));
  EXPECT_EQ(events_.All(Event::Kind::kCheckpoint).size(), 3);
  EXPECT_EQ(Must(Resume(3)), 9);
}

TEST_F(Checkpoints, ANewLeaderMakesUpForASaveThatWasUnderWay) {
  options_.checkpoints.steps = 10;
  Job job(3, options_);
  {
    const StalledDisk disk("step-0000000010-");
    for (int i = 0; i < 15; ++i) job.Run(Pass);
    job[0].Leave();
    job.Run(Pass);
    InParallel(2, [&](int i) {
      for (int step = 16; step < 18; ++step) Pass(job[i + 1]);
    });
    AwaitFile(17);
  }
}

TEST_F(Checkpoints, AreSavedByTheClockToo) {
  options_.checkpoints = {.folder = folder_, .every = absl::Nanoseconds(1)};
  Train(2);
  EXPECT_EQ(Must(Resume()), 1);
}

TEST_F(Checkpoints, HoldWhatTheProgramMadeOfAValidation) {
  {
    Job job(1, options_);
    for (int i = 0; i < 3; ++i) Pass(job[0]);
    Must(job[0].StartReadOnlyStep());
    ASSERT_TRUE(Must(job[0].Commit()).committed);
    job.state[0] = 103;
    EXPECT_FALSE(Must(job[0].StartStep()).resumed);
    ASSERT_OK(job[0].Commit());
  }
  Job job(1, options_);
  EXPECT_TRUE(Must(job[0].StartStep()).resumed);
  EXPECT_EQ(job.state[0], 103);
}

TEST_F(Checkpoints, OfADrainWaitForTheValidationThatFollowsTheLastStep) {
  options_.min_replicas = 3;
  {
    Job job(3, options_);
    job.Run([&](Manager& manager, int i) {
      Pass(manager);
      manager.Leave();
      Pass(manager);
      for (const char* label : {"validation", "test"}) {
        EXPECT_EQ(Must(manager.StartReadOnlyStep(label)).members.size(), 3);
        EXPECT_OK(Must(manager.Commit()).reason);
        ++job.state.at(i);
      }
      EXPECT_THAT(manager.StartStep(), Fails(kLeft, "left"));
    });
  }
  EXPECT_EQ(Must(Resume(3)), 2);
}

TEST_F(Checkpoints, ComeToDiskWithNoFurtherCallThoughAJoinerComesAtTheirStep) {
  Job job(2, options_);
  job.Run(Pass);
  job.Run(Pass);
  job.Add(options_);
  job.Run([&](Manager& manager, int i) {
    if (i < 2) {
      ASSERT_OK(manager.AwaitChange());
      Pass(manager);
    }
    EXPECT_EQ(Must(manager.StartStep()).members.size(), 3);
    EXPECT_OK(Must(manager.Commit()).reason);
  });
  AwaitFile(3);
}

TEST_F(Checkpoints, AreSavedAgainIfAValidationHasChangedTheStateSince) {
  {
    Job job(1, options_);
    for (int i = 0; i < 3; ++i) Pass(job[0]);
    ASSERT_OK(job[0].StartStep());
    ASSERT_OK(job[0].StartReadOnlyStep());
    job[0].Leave();
    EXPECT_OK(Must(job[0].Commit()).reason);
    job.state[0] = 103;
    EXPECT_THAT(job[0].StartStep(), Fails(kLeft, "left"));
  }
  EXPECT_EQ(Must(Resume()), 3);
}

TEST_F(Checkpoints, OfADrainDoNotWaitForAProgramThatOnlyValidates) {
  options_.timeout = absl::Milliseconds(200);
  {
    Job job(1, options_);
    Pass(job[0]);
    ++job.state[0];
    job[0].Leave();
    while (job[0].StartReadOnlyStep().ok()) ASSERT_OK(job[0].Commit());
  }
  options_.timeout = kPatience;
  EXPECT_EQ(Must(Resume()), 0) << "nothing says that the state was whole";
  options_.checkpoints.folder += "/unverified";
  EXPECT_EQ(Must(Resume()), 1);
}

TEST_F(Checkpoints, WithOtherSettingsAreResumedOnlyOnPurpose) {
  const auto run = [&](const std::string& rate, SamplerOptions data) -> absl::StatusOr<int64_t> {
    Job job(1, options_);
    if (data.size == 0) data.size = 100;
    const auto sampler = Must(Sampler::Create(job[0], data));
    EXPECT_OK(job[0].RegisterSetting("the rate", rate));
    const absl::StatusOr<StepInfo> step = job[0].StartStep();
    if (!step.ok()) return step.status();
    EXPECT_OK(Must(job[0].Commit()).reason);
    EXPECT_OK(job[0].Finish());
    return step->number;
  };
  EXPECT_EQ(Must(run("0.1", {.global_batch = 4})), 0);
  EXPECT_EQ(Must(run("0.1", {.global_batch = 4})), 1);
  const absl::Status refusal = run("0.2", {.global_batch = 4}).status();
  EXPECT_THAT(refusal, Fails(kRanksDisagree, "rate has '0.2' here, and '0.1' on the checkpoint"));
  EXPECT_THAT(refusal, Fails(kRanksDisagree, "--resume_anyway"));
  EXPECT_THAT(run("0.1", {.global_batch = 4, .seed = 7}), Fails(kRanksDisagree, "seed"));
  EXPECT_THAT(run("0.1", {.global_batch = 8}), Fails(kRanksDisagree, "--resume_anyway"));
  options_.checkpoints.resume_anyway = true;
  EXPECT_EQ(Must(run("0.2", {.size = 5, .global_batch = 8})), 2);
  options_.checkpoints.resume_anyway = false;
  EXPECT_EQ(Must(run("0.2", {.size = 5, .global_batch = 8})), 3);
}

TEST_F(Checkpoints, AJoinerOfALiveJobHealsAndReadsNoFile) {
  Job job(1, options_);
  for (int i = 0; i < 5; ++i) Pass(job[0]);
  job.Add(options_);
  job.Run([](Manager& manager, int) {
    do {
      Pass(manager);
    } while (manager.step().members.size() == 1);
  });
  ASSERT_EQ(events_.All(Event::Kind::kHeal).size(), 1);
  EXPECT_THAT(events_.All(Event::Kind::kHeal)[0].reason, testing::StartsWith("joined"));
}

TEST_F(Checkpoints, TheLastReplicaSavesBeforeASpareTakesOver) {
  options_.max_replicas = 1;
  options_.checkpoints.steps = 1000;
  Job job(1, options_);
  for (int i = 0; i < 4; ++i) Pass(job[0]);
  job.Add(options_);
  job.Run([&](Manager& manager, int i) {
    if (i == 1) {
      EXPECT_EQ(Must(manager.StartStep()).number, 5);
      return;
    }
    job.lighthouse().AwaitWaiting("1");
    manager.Leave();
    Pass(manager);
    EXPECT_EQ(manager.StartStep().status().code(), kLeft);
  });
  EXPECT_EQ(events_.All(Event::Kind::kRollback).size(), 0);
}

TEST_F(Checkpoints, AJoinerBringsOneThatIsAheadOfAStraggler) {
  Job job(1);
  Pass(job[0]);
  options_.checkpoints.steps = 999;
  Train(1000);
  job.Add(options_);
  job.Run([](Manager& manager, int) {
    while (Must(manager.StartStep()).number < 999) {
      ASSERT_OK(manager.Commit());
      if (manager.step().members.size() == 1) manager.AwaitChange().IgnoreError();
    }
  });
  EXPECT_EQ(job.state[0], 100 + 999);
}

TEST_F(Checkpoints, AReplicaWhoseOnlySourceDiedMidHealResumesFromOne) {
  Job job(1, options_);
  StateHooks hooks = {.save = [] { return State{}; }};
  ASSERT_OK(job[0].RegisterState("x", hooks));
  for (int i = 0; i < 4; ++i) Pass(job[0]);
  bool first = true;
  // A failure before then would send the source to wait for a quorum that nobody else asks for.
  std::latch source_is_in_its_step(1);
  hooks.load = [&](const std::string&) {
    source_is_in_its_step.wait();
    return std::exchange(first, false) ? absl::UnknownError("halfway") : absl::OkStatus();
  };
  ASSERT_OK(job.Add(options_).RegisterState("x", hooks));
  job.Run([&](Manager& manager, int i) {
    if (i == 1) {
      EXPECT_THAT(manager.StartStep(), Fails(kBadArgument, "halfway"));
      return;
    }
    EXPECT_OK(manager.AwaitChange());
    Pass(manager);
    EXPECT_OK(manager.StartStep());
    source_is_in_its_step.count_down();
  });
  job.Kill(0);
  EXPECT_EQ(Must(job[1].StartStep()).number, 3);
}

TEST_F(Checkpoints, ADeadWritersDraftMakesRoomEvenIfTheNextSaveFails) {
  options_.events_path = "";
  Train(4);
  const std::string draft = Files()[0] + ".draft-0000";
  std::ofstream(draft) << "half";
  Job job(1, options_);
  for (int i = 0; i < 3; ++i) Pass(job[0]);
  const auto full_disk = LowerLimit(RLIMIT_FSIZE, 20);
  Pass(job[0]);
  job.Kill(0);
  EXPECT_EQ(Files().size(), 1);
  EXPECT_FALSE(fs::exists(draft));
}

TEST_F(Checkpoints, FinishSavesTheLastState) {
  {
    Job job(1, options_);
    Pass(job[0]);
    ++job.state[0];
    ASSERT_OK(job[0].Finish());
  }
  EXPECT_EQ(Must(Resume()), 1);
}

TEST_F(Checkpoints, ATornOneIsPassedOverButNotTheLast) {
  Train(4);
  Train(7);
  fs::resize_file(Files()[1], fs::file_size(Files()[1]) - 1);
  EXPECT_EQ(Must(Resume()), 3);
  fs::resize_file(Files()[0], 0);
  EXPECT_THAT(Resume(), Fails(kCorrupt, Files()[1] + ": it is cut short"));
  EXPECT_EQ(Files().size(), 2);
}

TEST_F(Checkpoints, AForeignOneIsRefusedByName) {
  Train(4);
  options_.job = "other";
  EXPECT_THAT(Resume(), Fails(kRanksDisagree, Files()[0] + ": it belongs to job 'default'"));
  options_.job = "";
  Job job(1, options_);
  int extra = 0;
  ASSERT_OK(job[0].RegisterBuffer("extra", Buffer::Of(&extra, 1)));
  EXPECT_THAT(job[0].StartStep(),
              Fails(kRanksDisagree, "'extra' is registered here, but not on the checkpoint"));
  EXPECT_THAT(checkpoint::Reader::Open(Files()[0], {"default", 0, 2}),
              Fails(kRanksDisagree, "shard 0 of 1, and this is shard 0 of 2"));
}

TEST_F(Checkpoints, NoDamageGoesUnnoticed) {
  Train(4);
  const std::string path = Files()[0];
  const std::string good = Contents(path);
  const auto check = [&](const std::string& bytes) {
    std::ofstream(path) << bytes;
    const auto reader = checkpoint::Reader::Open(path, {"default"});
    return reader.ok() ? reader->Verify([] {}) : reader.status();
  };
  ASSERT_OK(check(good));
  EXPECT_THAT(check(good + "x"), Fails(kCorrupt, "past its end"));
  for (size_t i = 0; i < good.size(); ++i) {
    std::string flipped = good;
    flipped[i] ^= 4;
    EXPECT_EQ(check(flipped).code(), kCorrupt) << i;
    EXPECT_EQ(check(good.substr(0, i)).code(), kCorrupt) << i;
  }
  std::string later = good;
  later[8] = 3;
  later[12] = ~3;
  EXPECT_THAT(check(later), Fails(kUnsupported, "format 3"));
}

TEST_F(Checkpoints, AFullDiskHarmsNeitherTrainingNorTheLastGoodOne) {
  options_.events_path = "";
  Train(4);
  const std::vector<std::string> before = Files();
  const auto full_disk = LowerLimit(RLIMIT_FSIZE, 20);
  Train(20);
  options_.timeout = absl::Milliseconds(200);  // For which a drain keeps trying.
  Job job(1, options_);
  Pass(job[0]);
  job[0].Leave();
  Pass(job[0]);
  EXPECT_THAT(job[0].StartStep(), Fails(kExhausted, "could not save the job's state"));
  EXPECT_EQ(Files(), before);
  options_.timeout = kPatience;
  EXPECT_EQ(Must(Resume()), 3);
}

TEST_F(Checkpoints, AFolderThatCannotBeMadeIsNamedAtOnce) {
  std::ofstream(parent_ / "file") << "in the way";
  EXPECT_THAT(checkpoint::Folder(parent_ / "file/saved", {}).Prepare(),
              Fails(kBadArgument, "file/saved: Not a directory"));
}

// Every later release must read these files.
TEST_F(Checkpoints, EachFormatStillOpens) {
  for (const char* files : {TEST_DATA "/checkpoint-format-1", TEST_DATA "/checkpoint-format-2"}) {
    fs::remove_all(folder_);
    fs::create_directories(folder_);
    fs::copy(files, folder_);
    EXPECT_EQ(Must(Resume()), 3);
  }
}

}  // namespace
}  // namespace stayline::test
