// Saves in the background, of states that are too large to be copied before the step begins.

#include <cstring>
#include <filesystem>
#include <set>

#include "absl/time/clock.h"

#include "checkpoint/folder.h"
#include "checkpoint/shard_files.h"
#include "tests/support/event_file.h"
#include "tests/support/job.h"
#include "tests/support/lower_limit.h"
#include "tests/support/stalled_disk.h"

namespace stayline::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Each update writes the number of steps all over the weights.
class Snapshots : public testing::Test {
 protected:
  static constexpr size_t kOneFile = 8 << 20;
  static constexpr size_t kTwoParts = 65 << 20;

  void Begin(int replicas, size_t bytes, const std::vector<std::string>& folders = {}) {
    job_.emplace(0, options_, replicas);
    for (int i = 0; i < replicas; ++i) {
      ManagerOptions options = options_;
      if (!folders.empty()) options.checkpoints.folder = folders[i];
      Manager& manager = job_->Add(options);
      weights_.at(i).assign(bytes, 0);
      own_.at(i) = i;
      ASSERT_OK(manager.RegisterBuffer("own", Buffer::Of(&own_.at(i), 1), StateKind::kCopied));
      ASSERT_OK(manager.RegisterBuffer("weights", Buffer::Of(weights_.at(i))));
    }
  }

  void TrainOne(int i, int64_t until, const std::function<void(int)>& inside = [](int) {}) {
    for (int64_t done = 0; done < until;) {
      done = Must((*job_)[i].StartStep()).number;
      inside(i);
      if (Must((*job_)[i].Commit()).committed) Set(i, ++done);
    }
  }
  void Train(int64_t until, const std::function<void(int)>& inside = [](int) {}) {
    job_->Run([&](Manager&, int i) { TrainOne(i, until, inside); });
  }
  void Set(int i, int64_t value) {
    std::memset(weights_.at(i).data(), static_cast<int>(value), weights_.at(i).size());
  }

  // Ends the job, and returns the step at which one with these folders resumes.
  int64_t Resume(const std::vector<std::string>& folders = {}) {
    const size_t bytes = weights_[0].size();
    Begin(std::max<int>(1, static_cast<int>(folders.size())), bytes, folders);
    int64_t step = 0;
    job_->Run([&](Manager& manager, int i) {
      do {
        ASSERT_OK(manager.StartStep());
      } while (!Must(manager.Commit()).committed);
      const auto value = static_cast<uint8_t>(manager.step().number.value());
      EXPECT_EQ(std::memcmp(weights_.at(i).data(),
                            std::string(bytes, static_cast<char>(value)).data(), bytes),
                0);
      if (i == 0) step = value;
    });
    return step;
  }

  static std::vector<std::string> FilesIn(const std::string& folder) {
    const std::set<fs::path> paths(fs::directory_iterator(folder), {});
    return {paths.begin(), paths.end()};
  }

  const TempFolder parent_;
  const std::string folder_ = parent_ / "saved";
  EventFile events_;
  ManagerOptions options_ = {.events_path = events_.path(),
                             .checkpoints = {.folder = folder_, .steps = 3, .auto_save = false}};
  std::array<std::vector<uint8_t>, 3> weights_;
  std::array<int, 3> own_ = {};
  std::optional<Job> job_;
};

TEST_F(Snapshots, ADiskThatHangsStallsNoStepAndThenGetsTheStateAsItWas) {
  Begin(2, kOneFile);
  {
    const StalledDisk disk(folder_);
    Train(20);
    StalledDisk::AwaitWriters(1);
    EXPECT_THAT(FilesIn(folder_), ElementsAre(HasSubstr(".draft-")));
  }
  EXPECT_EQ(Resume(), 3);
}

TEST_F(Snapshots, TheEarlierCheckpointsStayWhileTheDiskHangs) {
  options_.checkpoints.keep = 1;
  Begin(1, kOneFile);
  Train(4);
  ASSERT_EQ(Resume(), 3);
  const StalledDisk disk(folder_);
  Train(20);
  StalledDisk::AwaitWriters(1);
  EXPECT_OK(Must(checkpoint::OpenShardFiles(folder_)).at(0).reader.Verify([] {}));
}

TEST_F(Snapshots, EachNamedStepIsSavedIfTheStepsLeaveTimeForIt) {
  options_.checkpoints.steps = 1;
  Begin(1, 100);
  const checkpoint::Folder folder(folder_, {});
  for (int step = 1; step <= 3; ++step) {
    Train(step + 1, [&](int) { absl::SleepFor(absl::Milliseconds(150)); });
    Eventually("its file", [&] {
      const std::vector<Version> versions = Must(folder.List());
      return !versions.empty() && versions[0].step == step;
    });
  }
}

TEST_F(Snapshots, WithNoRoomForACopyTheSaveIsStreamed) {
  const auto no_copy = LowerLimit(RLIMIT_FSIZE, 1 << 30);
  Begin(2, 4 * kOneFile);
  Train(5);
  EXPECT_EQ(Resume(), 3);
}

TEST_F(Snapshots, AStreamedSaveThatFailsEndsNoStep) {
  const auto full_disk = LowerLimit(RLIMIT_FSIZE, 1 << 20);
  Begin(2, 4 * kOneFile);
  Train(8);
  job_.reset();
  EXPECT_THAT(FilesIn(folder_), IsEmpty());
}

TEST_F(Snapshots, WeightsThatAProgramSwapsInDuringAStepAreNotSaved) {
  for (const int replicas : {1, 2}) {
    job_.reset();
    fs::remove_all(folder_);
    Begin(replicas, kTwoParts / 2);
    std::optional<StalledDisk> disk(folder_);
    Train(1);  // In which a joiner reads them in place.
    Train(6, [&](int i) {
      const uint8_t own = std::exchange(weights_.at(i).back(), 99);
      // Until the copy has been made.
      if ((*job_)[i].step().number == 3 && (*job_)[i].step().is_leader) {
        StalledDisk::AwaitWriters(1);
        disk.reset();
      }
      weights_.at(i).back() = own;
    });
    // The swap may come after all reading, in the copy, or only in the hash, which the vote finds.
    EXPECT_THAT(Resume(), testing::AnyOf(3, 4, 5));
  }
}

TEST_F(Snapshots, OneOfADamagedLeaderIsNotPublished) {
  Begin(3, kOneFile);
  Train(3);
  weights_[0][kOneFile / 2] ^= 1;
  Train(5);
  EXPECT_THAT(events_.All(Event::Kind::kDamage), testing::Not(IsEmpty()));
  EXPECT_EQ(Resume(), 3);
}

TEST_F(Snapshots, OneOfAStepThatIsDroppedIsNotPublished) {
  Begin(1, kOneFile);
  Train(3);
  ASSERT_OK((*job_)[0].StartStep());
  ASSERT_OK((*job_)[0].StartReadOnlyStep());
  Set(0, 99);
  ASSERT_OK((*job_)[0].Commit());
  job_.reset();
  EXPECT_THAT(FilesIn(folder_), IsEmpty());
}

TEST_F(Snapshots, MembersThatShareAFolderEachWriteAPart) {
  options_.checkpoints.keep = 1;
  Begin(3, kTwoParts);
  {
    const StalledDisk disk(".part-");
    Train(4);
    StalledDisk::AwaitWriters(2);  // The leader would write one after the other.
  }
  job_->Kill(0);
  const std::vector<std::string> files = FilesIn(folder_);
  ASSERT_THAT(files, ElementsAre(testing::EndsWith(".ckpt"), HasSubstr(".part-0-of-2-"),
                                 HasSubstr(".part-1-of-2-")));
  EXPECT_LT(fs::file_size(files[0]), 1000);
  EXPECT_EQ(Resume(), 3);

  fs::rename(files[2], parent_ / "away");
  EXPECT_THAT(checkpoint::OpenShardFiles(folder_), Fails(kCorrupt, "its part " + files[2]));
  Train(7);
  job_.reset();
  EXPECT_THAT(FilesIn(folder_), ElementsAre(HasSubstr("step-0000000006-")));
}

TEST_F(Snapshots, TheLeaderWritesThePartOfAMemberThatHasAnotherFolder) {
  const std::string other = parent_ / "other";
  Begin(2, kTwoParts, {folder_, other});
  Train(4);
  job_.reset();
  EXPECT_THAT(FilesIn(other), IsEmpty());
  EXPECT_EQ(FilesIn(folder_).size(), 3);
  EXPECT_EQ(Resume(), 3);
}

TEST_F(Snapshots, MembersThatShareNoFolderResumeFromWhicheverHasTheNewest) {
  const std::vector<std::string> folders = {parent_ / "a", parent_ / "b", parent_ / "c"};
  // A run for each save, as one is left out if the one before is still under way.
  for (const auto& [folder, steps] :
       {std::pair(folders[0], 4), std::pair(folders[2], 4), std::pair(folders[2], 7)}) {
    Begin(1, 100, {folder});
    Train(steps);
  }
  EXPECT_EQ(Resume(folders), 6);
}

}  // namespace
}  // namespace stayline::test
