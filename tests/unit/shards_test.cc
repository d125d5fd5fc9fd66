// Replicas of several shards, as threads of one process.

#include <array>
#include <filesystem>
#include <numeric>

#include "checkpoint/folder.h"
#include "shards/shard_group.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/stalled_disk.h"

namespace stayline::test {
namespace {

using testing::Each;

constexpr int kShards = 3;

// Replicas named "0", "1" and so on. The state of each shard is one number.
class Shards : public testing::Test {
 protected:
  using Program = std::function<void(Manager&, int replica, int shard)>;

  void Add(int replica, const ManagerOptions& common = {}) {
    InParallel(kShards, [&](int shard) {
      ManagerOptions options = common;
      options.shard = shard;
      options.shard_count = kShards;
      auto& manager = managers_[replica][shard] =
          lighthouse_.Join(std::to_string(replica), options);
      state_[replica][shard] = (100 * replica) + shard;
      ASSERT_OK(manager->RegisterBuffer("state", Buffer::Of(&state_[replica][shard], 1)));
    });
  }

  void Begin(const ManagerOptions& options = {}) {
    Add(0, options);
    Add(1, options);
    // A test's short timeout is not for the start.
    Run([](Manager& manager, int, int) {
      manager.SetSlack(kPatience);
      Pass(manager);
      manager.SetSlack(absl::ZeroDuration());
    });
  }

  // On all shards that live.
  void Run(const Program& program) {
    InParallel(3 * kShards, [&](int i) {
      const auto& manager = managers_[i / kShards][i % kShards];
      if (manager != nullptr) program(*manager, i / kShards, i % kShards);
    });
  }

  LocalLighthouse lighthouse_{2};
  std::array<std::array<int, kShards>, 3> state_ = {};
  std::array<std::array<std::unique_ptr<Manager>, kShards>, 3> managers_;
};

TEST_F(Shards, EachHealsFromAndReducesWithItsOwnNumber) {
  Begin();
  EXPECT_EQ(state_[0], state_[1]);
  Run([&](Manager& manager, int replica, int shard) {
    EXPECT_EQ(state_[replica][shard] % 100, shard);
    const StepInfo step = Must(manager.StartStep());
    EXPECT_EQ(step.rank, replica);
    EXPECT_EQ(step.shard, shard);
    int value = (10 * shard) + replica;
    manager.AllReduce(Buffer::Of(&value, 1), Average::kNone);
    EXPECT_EQ(Must(manager.Commit()).samples, 2);
    EXPECT_EQ(value, (20 * shard) + 1);
    EXPECT_OK(manager.Finish());
    EXPECT_OK(manager.Finish());
    EXPECT_EQ(manager.StartStep().status().code(), kJobFinished);
  });
}

TEST_F(Shards, AllRedoTheirContributionsThoughOnlyOneHasFailed) {
  Begin({.keep_steps = true});
  std::array<std::array<int, kShards>, 2> own = {{{1, 2, 3}, {10, 20, 30}}};
  std::array<std::array<int, kShards>, 2> sums = {};
  Run([&](Manager& manager, int replica, int shard) {
    ASSERT_OK(manager.StartStep());
    if (replica == 1 && shard == 2) return;
    Operation sum = Operation::AllReduce(Buffer::Of(&own[replica][shard], 1),
                                         Buffer::Of(&sums[replica][shard], 1));
    sum.blocking = shard < 2;
    manager.Contribute(sum);
  });
  ASSERT_EQ(sums[0][1], 22);
  managers_[1] = {};
  Run([](Manager& manager, int, int) {
    EXPECT_EQ(Must(manager.AwaitContributions()).members.size(), 1);
    EXPECT_OK(Must(manager.Commit()).reason);
  });
  EXPECT_EQ(sums[0], own[0]);
}

TEST_F(Shards, AnEarlyVetoDoesNotStartTheClockForSiblingsThatCompute) {
  Begin({.timeout = absl::Milliseconds(500), .keep_steps = true});
  Run([](Manager& manager, int, int shard) {
    ASSERT_OK(manager.StartStep());
    if (shard == 0) manager.ReportError(absl::InternalError("bad batch"));
  });
  // The clock does start for a shard that has stopped computing, and it runs out.
  EXPECT_THAT(managers_[1][0]->Commit(), Fails(kPeerLost, "has kept it waiting"));
  managers_[1] = {};
  Run([](Manager& manager, int, int) {
    EXPECT_THAT(Must(manager.Commit()).reason, Fails(kAborted, "bad batch"));
  });
}

TEST_F(Shards, NoneAwaitsContributionsForASiblingThatHasVetoed) {
  Begin({.keep_steps = true});
  Run([](Manager& manager, int, int shard) {
    ASSERT_OK(manager.StartStep());
    if (shard == 1) return manager.ReportError(absl::InternalError("bad batch"));
    EXPECT_OK(manager.AwaitContributions());
  });
  Run([](Manager& manager, int, int) {
    EXPECT_THAT(Must(manager.Commit()).reason, Fails(kAborted, "bad batch"));
    Pass(manager);
  });
}

TEST_F(Shards, OneShardVetoesWhileItsSiblingsVoteYes) {
  Begin();
  Run([](Manager& manager, int replica, int shard) {
    ASSERT_OK(manager.StartStep());
    if (replica == 1 && shard == 2) manager.ReportError(absl::InternalError("bad batch"));
    EXPECT_THAT(Must(manager.Commit()).reason,
                Fails(kAborted, replica == 1 ? "shard 2: vetoed: bad batch" : "vetoed by 1"));
    Pass(manager);
    EXPECT_EQ(manager.step().number, 1);
  });
}

// The timeouts are long, so a sibling that waited for one would fail the test.
TEST_F(Shards, AShardDiesJustBeforeTheVote) {
  for (const int victim : {0, 2}) {
    if (victim == 0) Begin();
    Run([](Manager& manager, int, int) { ASSERT_OK(manager.StartStep()); });
    Run([&](Manager& manager, int replica, int shard) {
      if (replica == 1 && shard == victim) return managers_[1][victim].reset();
      const absl::StatusOr<StepOutcome> outcome = manager.Commit();
      if (replica == 1) {
        EXPECT_THAT(outcome, Fails(kPeerLost, absl::StrCat("1 is over: lost shard ", victim)));
        EXPECT_THAT(manager.StartStep(), Fails(kPeerLost, "is over"));
      } else {
        EXPECT_FALSE(Must(outcome).committed);
        Pass(manager);
        EXPECT_EQ(manager.step().members.size(), 1);
      }
    });
    managers_[1] = {};
    Add(1);
    Run([](Manager& manager, int, int) {
      do {
        Pass(manager);
      } while (manager.step().members.size() == 1);
    });
    EXPECT_EQ(state_[0], state_[1]);
  }
}

TEST_F(Shards, AHookThatFailsOnOneShardFailsTheHealOnAll) {
  Add(0, {.initial_step = Step(5)});
  Add(1);
  std::array<int, kShards> loads = {};
  Run([&](Manager& manager, int replica, int shard) {
    const auto load = [&, shard](const std::string&) {
      return ++loads[shard] == 1 && shard == 1 ? absl::InternalError("no") : absl::OkStatus();
    };
    ASSERT_OK(manager.RegisterState("fragile", {.save = [] { return State{}; }, .load = load}));
    if (replica == 1) {
      EXPECT_THAT(manager.StartStep(), Fails(kBadArgument, "shard 1: a hook of state 'fragile'"));
    }
    while (Must(manager.StartStep()).number == 5) ASSERT_OK(manager.Commit());
  });
  EXPECT_THAT(loads, Each(2));
}

TEST_F(Shards, ALeaveOnOneShardTakesAllOutAtOneStep) {
  Begin();
  managers_[1][1]->Leave();
  Run([](Manager& manager, int replica, int) {
    Pass(manager);
    if (replica == 0) return Pass(manager);
    EXPECT_EQ(manager.StartStep().status().code(), kLeft);
  });
}

TEST_F(Shards, ThoseThatTakeDifferentBranchesAreTold) {
  Begin();
  managers_[0] = {};
  Run([](Manager& manager, int, int shard) {
    EXPECT_THAT(shard == 1 ? manager.StartReadOnlyStep("test") : manager.StartStep(),
                Fails(kRanksDisagree, "about to train, and shard 1 to take the read-only step"));
  });
}

class Unobserved final : public shards::ShardGroup::Observer {
  void OnRequest(const protocol::Request& /*request*/) override {}
  void OnShardProgress() override {}
  void OnInterruption(QuorumId /*quorum*/, const absl::Status& /*reason*/) override {}
  void OnLoss(const absl::Status& /*loss*/) override {}
  void OnKill() override {}
  void OnOverdue(const std::string& /*reason*/) override {}
  bool ProgramWaits() override { return false; }
};

TEST(ShardGroup, AnInterruptionMayComeLateOrEarly) {
  Unobserved observer;
  shards::ShardGroup group({"a"}, 0, {}, kPatience);
  group.Start(observer);
  const std::stop_token second = group.Watch({2});
  group.Interrupt({1}, absl::AbortedError("late"));
  group.Interrupt({3}, absl::AbortedError("early"));
  EXPECT_FALSE(second.stop_requested());
  group.Interrupt({2}, absl::AbortedError("in time"));
  EXPECT_TRUE(second.stop_requested());
  EXPECT_TRUE(group.Watch({3}).stop_requested());
  EXPECT_THAT(group.interruption({3}), Fails(kAborted, "early"));
}

TEST_F(Shards, MustReportTheSameSamples) {
  Begin();
  Run([](Manager& manager, int replica, int shard) {
    ASSERT_OK(manager.StartStep());
    manager.ReportSamples(replica == 0 && shard == 2 ? 7 : 8);
    const absl::StatusOr<StepOutcome> outcome = manager.Commit();
    if (replica == 1) {
      EXPECT_FALSE(Must(outcome).committed);
      return;
    }
    EXPECT_THAT(outcome, Fails(kBadArgument, "reported 8 samples and shard 2 7"));
  });
}

TEST_F(Shards, OneThatHangsEndsItsReplica) {
  Begin({.timeout = absl::Seconds(1)});
  managers_[0] = {};
  Run([](Manager& manager, int, int shard) {
    if (shard == 1) return;
    EXPECT_THAT(manager.StartStep(), Fails(kPeerLost, "shard 1 has kept it waiting for 2s"));
  });
}

TEST_F(Shards, TheAuditNamesTheShard) {
  Begin({});
  ++state_[1][2];
  Run([](Manager& manager, int, int) {
    ASSERT_OK(manager.StartStep());
    EXPECT_THAT(manager.Commit(),
                Fails(kRanksDisagree, "shard 2: 'state' has one value on 0, another on 1"));
  });
}

TEST_F(Shards, NonePublishesItsFileWhileAnotherIsStillWriting) {
  const TempFolder folder;
  Begin({.checkpoints = {.folder = folder / "saved", .steps = 2}});
  const checkpoint::Folder of_first(folder / "saved", {});
  const auto step = [&] { Run([](Manager& manager, int, int) { Pass(manager); }); };
  {
    const StalledDisk disk("shard-1");
    for (int i = 0; i < 20; ++i) step();
    StalledDisk::AwaitWriters(1);
    step();
    EXPECT_THAT(Must(of_first.List()), testing::IsEmpty());
  }
  Eventually("the checkpoint", [&] {
    step();
    return !Must(of_first.List()).empty();
  });
  EXPECT_EQ(Must(of_first.List()).back().step, 2);
  managers_ = {};  // They may still be writing, and the folder goes first.
}

// Six numbers, of which each shard has its part.
TEST(Resharding, AHookGetsWhatAllShardsHaveSavedAndWithNoneItIsRefused) {
  const TempFolder folder;
  const auto run = [&](int count, bool has_hook) {
    LocalLighthouse lighthouse(1);
    std::vector<absl::Status> endings(count);
    InParallel(count, [&](int shard) {
      std::vector<int> part(6 / count);
      const size_t first = shard * part.size();
      std::iota(part.begin(), part.end(), first);
      StateHooks hooks = {.save = [&] { return State{{{"part", Buffer::Of(part)}}}; }};
      const auto reshard = [&](const std::vector<SavedState>& shards) {
        std::vector<int> whole;
        for (const SavedState& saved : shards) {
          std::vector<int> next(saved.state.buffers.at(0).buffer.count);
          RETURN_IF_ERROR(saved.read(0, Buffer::Of(next)));
          whole.insert(whole.end(), next.begin(), next.end());
        }
        std::ranges::copy(std::span(whole).subspan(first, part.size()), part.begin());
        return absl::OkStatus();
      };
      if (has_hook) hooks.reshard = reshard;
      const auto manager =
          lighthouse.Join("0", {.shard = shard,
                                .shard_count = count,
                                .checkpoints = {.folder = folder / "saved", .keep = 1}});
      ASSERT_OK(manager->RegisterState("numbers", hooks));
      ASSERT_OK(Sampler::Create(*manager, {.size = 100, .global_batch = 4}));
      const absl::StatusOr<StepInfo> step = manager->StartStep();
      endings[shard] = step.status();
      if (!step.ok()) return;
      ASSERT_OK(manager->Commit());
      for (size_t i = 0; i < part.size(); ++i) EXPECT_EQ(part[i]++, first + i + step->number);
      EXPECT_OK(manager->Finish());
    });
    return endings[0];
  };
  for (const int count : {2, 3, 6, 1, 2}) EXPECT_OK(run(count, true));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "saved"), {}), 2);
  EXPECT_EQ(Must(checkpoint::Folder(folder / "saved", {}).List()).at(0).step, 5);
  EXPECT_THAT(
      run(3, false),
      Fails(kRanksDisagree, "saved by 2 shard(s), and nothing says how to divide 'numbers'"));
}

TEST_F(Shards, ResumeFromTheNewestCheckpointThatIsCompleteOnAll) {
  const TempFolder folder;
  const ManagerOptions options = {.checkpoints = {.folder = folder / "saved"}};
  Begin(options);
  const auto first = state_[0];
  for (const int steps : {2, 4}) {
    Run([&](Manager& manager, int replica, int shard) {
      if (steps == 2) ++state_[replica][shard];
      for (; Must(manager.StartStep()).number < steps; ++state_[replica][shard]) {
        ASSERT_OK(manager.Commit());
      }
      EXPECT_OK(manager.Abandon(absl::InternalError("a bug")));
    });
    managers_ = {};
    if (steps == 2) Add(0, options);
  }
  int removed = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder / "saved")) {
    const std::string name = file.path().filename();
    if (name.starts_with("step-0000000004") && name.ends_with("shard-1.ckpt"))
      removed += remove(file) ? 1 : 0;
  }
  ASSERT_EQ(removed, 1);
  Add(0, options);
  Run([&](Manager& manager, int, int shard) {
    EXPECT_EQ(Must(manager.StartStep()).number, 2);
    EXPECT_EQ(state_[0][shard], first[shard] + 2);
  });
}

}  // namespace
}  // namespace stayline::test
