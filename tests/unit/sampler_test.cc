#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "sampler/permutation.h"
#include "sampler/position.h"
#include "sampler/sample_assigner.h"
#include "tests/support/job.h"

namespace stayline::test {
namespace {

using testing::Each;
using testing::ElementsAre;

std::vector<int64_t> Order(int64_t size, uint64_t seed, int64_t epoch) {
  const Permutation permutation(size, seed, epoch);
  std::vector<int64_t> order(size);
  for (int64_t i = 0; i < size; ++i) order[i] = permutation.At(i);
  return order;
}

TEST(Permutation, HasEveryIndexOnce) {
  for (const int64_t size : {1, 2, 3, 4, 5, 16, 17, 1000, 4097}) {
    std::vector<int64_t> order = Order(size, 3, 0);
    std::ranges::sort(order);
    std::vector<int64_t> all(size);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(order, all);
  }
}

TEST(Permutation, DependsOnTheSeedAndTheEpoch) {
  EXPECT_NE(Order(100, 1, 0), Order(100, 2, 0));
  EXPECT_NE(Order(100, 1, 0), Order(100, 1, 1));
}

// A saved position means nothing under another order.
TEST(Permutation, NeverChanges) {
  EXPECT_THAT(Order(10, 1, 2), ElementsAre(3, 0, 7, 9, 1, 5, 8, 4, 6, 2));
}

TEST(Position, AssignsWhatWasHandedBackFirst) {
  Position position(10, 0);
  position.Advance(6, {{2, 4}});
  EXPECT_EQ(position.remaining(), 6);
  EXPECT_THAT(position.Peek({0, 3}), ElementsAre(IndexRange{2, 4}, IndexRange{6, 7}));
  position.Advance(1, {});
  EXPECT_THAT(position.Peek({0, 5}), ElementsAre(IndexRange{3, 4}, IndexRange{6, 10}));
  position.Advance(5, {{9, 10}});
  EXPECT_EQ(position.epoch(), 0);
  position.Advance(1, {});
  EXPECT_EQ(position.epoch(), 1);
  EXPECT_EQ(position.remaining(), 10);
}

TEST(Position, UsesEachPositionOnceWhateverIsHandedBack) {
  std::mt19937 random(1);
  Position position(997, 0);
  for (int64_t epoch = 0; epoch < 20; ++epoch) {
    std::vector<int> uses(position.size());
    while (position.epoch() == epoch) {
      const int64_t batch = std::min<int64_t>(1 + (random() % 60), position.remaining());
      const auto parts = static_cast<int64_t>(1 + (random() % 7));
      std::vector<IndexRange> unused;
      for (int64_t part = 0; part < parts; ++part) {
        const bool lost = random() % 3 == 0;
        for (const IndexRange& range : position.Peek(EvenPart(batch, parts, part))) {
          if (lost) unused.push_back(range);
          for (int64_t i = range.begin; i < range.end && !lost; ++i) ++uses[i];
        }
      }
      position.Advance(batch, unused);
      ASSERT_EQ(Must(Position::Decode(position.Encode())), position);
    }
    EXPECT_THAT(uses, testing::Each(1));
  }
}

TEST(Position, RefusesForeignBytes) {
  EXPECT_THAT(Position::Decode(""), Fails(kBadArgument, "not a sampler's position"));
  EXPECT_THAT(Position::Decode("hello"), Fails(kBadArgument, "not a sampler's position"));
  EXPECT_THAT(Position::Decode("\x08\x02"), Fails(kUnsupported, "format 2"));
  // Format 1, 5 samples, and the cursor at 9.
  EXPECT_THAT(Position::Decode("\x08\x01\x10\x05\x28\x09"), Fails(kBadArgument, "not a sampler's"));
}

// Checkpoints store it.
TEST(SampleAssigner, HasASignatureThatNamesFixedBatchesOnlyIfThereAreAny) {
  EXPECT_EQ(SampleAssigner({.size = 9, .global_batch = 4}).Signature(),
            "9 shuffled samples in batches of 4");
  EXPECT_EQ(SampleAssigner({.size = 9, .global_batch = 4, .fixed_batch = 2}).Signature(),
            "9 shuffled samples in batches of 4, cut every 2");
}

// Assigns a step to a random number of replicas, of which some hand their shares back. Returns the
// shares that were used.
std::vector<SampleShare> AssignAtRandom(SampleAssigner& assigner, std::mt19937& random) {
  StepInfo step = {.number = Step(static_cast<int64_t>(random() % 100))};
  const auto size = static_cast<int>(1 + (random() % 7));
  for (int rank = 0; rank < size; ++rank) {
    step.members.emplace_back(std::to_string(rank));
    step.contributors.emplace_back(rank);
  }
  StepOutcome outcome;
  std::vector<SampleShare> used;
  for (const Rank rank : step.contributors) {
    if (random() % 3 == 0) continue;
    step.rank = rank;
    used.push_back(assigner.Assign(step));
    outcome.contributors.push_back({rank, std::ssize(used.back().indices)});
  }
  assigner.Advance(step, outcome);
  return used;
}

TEST(SampleAssigner, AssignsEachFixedBatchWholeAndOnceWhateverIsHandedBack) {
  constexpr int64_t kSize = 203;
  constexpr int64_t kFixed = 4;
  std::mt19937 random(1);
  SampleAssigner assigner({.size = kSize, .global_batch = 20, .seed = 5, .fixed_batch = kFixed});
  const auto cut = [](const std::vector<int64_t>& indices, auto& batches) {
    for (auto at = indices.begin(); at != indices.end(); at += std::ssize(batches.back())) {
      batches.emplace_back(at, at + std::min<int64_t>(indices.end() - at, int64_t{kFixed}));
    }
  };
  for (int64_t epoch = 0; epoch < 20; ++epoch) {
    std::vector<std::vector<int64_t>> expected;
    std::vector<std::vector<int64_t>> found;
    cut(Order(kSize, 5, epoch), expected);
    while (assigner.position().epoch() == epoch) {
      for (const SampleShare& share : AssignAtRandom(assigner, random)) {
        EXPECT_EQ(share.epoch, epoch);
        cut(share.indices, found);
      }
    }
    EXPECT_THAT(found, testing::UnorderedElementsAreArray(expected));
  }
}

// Trains three replicas for an epoch, and returns the sizes of its batches. Replica 1 gives its
// share back in the second step, and replica 2 vetoes the third once.
std::vector<int64_t> RunEpoch(SamplerOptions options) {
  std::array<std::vector<int64_t>, 3> used;
  std::vector<int64_t> batches;
  Job(3).Run([&](Manager& manager, int i) {
    const auto sampler = Must(Sampler::Create(manager, options));
    for (int attempt = 0;; ++attempt) {
      const StepInfo step = Must(manager.StartStep());
      if (sampler->epoch() == 1) break;
      SampleShare share = sampler->Share(step);
      if (attempt == 1 && i == 1) {
        manager.ReportSamples(0);
        share.indices.clear();
      }
      if (attempt == 2 && i == 2) manager.ReportError(absl::InternalError("no"));
      manager.AllReduce(Buffer::Of(&share.weight, 1), Average::kNone);
      const StepOutcome outcome = Must(manager.Commit());
      if (!outcome.committed) continue;
      EXPECT_DOUBLE_EQ(share.weight * static_cast<double>(share.batch_size),
                       static_cast<double>(outcome.samples));
      used[i].insert(used[i].end(), share.indices.begin(), share.indices.end());
      if (i == 0) batches.push_back(outcome.samples);
    }
    EXPECT_OK(manager.Finish());
  });
  std::vector<int> uses(options.size);
  for (const std::vector<int64_t>& indices : used) {
    for (const int64_t index : indices) ++uses.at(index);
  }
  EXPECT_THAT(uses, Each(1));
  return batches;
}

TEST(Sampler, SplitsAGlobalBatchAndUsesEachSampleOnce) {
  EXPECT_THAT(RunEpoch({.size = 38, .global_batch = 10}), ElementsAre(10, 6, 10, 10, 2));
}

TEST(Sampler, GivesEachReplicaItsBatchAndUsesEachSampleOnce) {
  EXPECT_THAT(RunEpoch({.size = 38, .replica_batch = 4}), ElementsAre(12, 8, 12, 6));
}

TEST(Sampler, AnEpochEndsThoughOneReplicaAlwaysHandsItsShareBack) {
  Job(2).Run([](Manager& manager, int i) {
    const auto sampler = Must(Sampler::Create(manager, {.size = 9, .global_batch = 4}));
    for (int step = 0; step < 10 && sampler->epoch() == 0; ++step) {
      sampler->Share(Must(manager.StartStep()));
      if (i == 0) manager.ReportSamples(0);
      ASSERT_TRUE(Must(manager.Commit()).committed);
    }
    EXPECT_EQ(sampler->epoch(), 1);
  });
}

TEST(Sampler, ChecksItsOptionsAndRestoresASavedPosition) {
  Job job(1);
  const auto create = [&](const SamplerOptions& options) {
    return Sampler::Create(job[0], options);
  };
  EXPECT_THAT(create({.global_batch = 1}).status(), Fails(kBadArgument, "size is 0"));
  EXPECT_THAT(create({.size = 9}).status(), Fails(kBadArgument, "either"));
  EXPECT_THAT(create({.size = 9, .global_batch = 1, .replica_batch = 1}).status(),
              Fails(kBadArgument, "either"));
  EXPECT_THAT(create({.size = 9, .global_batch = 4, .fixed_batch = 3}).status(),
              Fails(kBadArgument, "multiple"));
  EXPECT_THAT(create({.size = 9, .replica_batch = 4, .fixed_batch = 2}).status(),
              Fails(kBadArgument, "global_batch is 0"));
  const auto sampler = Must(create({.size = 9, .global_batch = 2, .shuffle = false}));
  const auto other = Must(create({.size = 8, .global_batch = 2, .name = "other"}));
  Pass(job[0]);
  const std::string saved = sampler->Save();
  EXPECT_THAT(sampler->Restore(saved), Fails(kBadArgument, "only before the first step"));

  Job resumed(1);
  const auto again =
      Must(Sampler::Create(resumed[0], {.size = 9, .global_batch = 2, .shuffle = false}));
  EXPECT_THAT(again->Restore(other->Save()), Fails(kBadArgument, "saved for 8 samples"));
  ASSERT_OK(again->Restore(saved));
  EXPECT_THAT(again->Share(Must(resumed[0].StartStep())).indices, ElementsAre(2, 3));
}

TEST(Sampler, ForecastsWhatLaterStepsAssign) {
  Job(3).Run([](Manager& manager, int) {
    const auto sampler = Must(Sampler::Create(manager, {.size = 20, .global_batch = 7}));
    const StepInfo first = Must(manager.StartStep());
    std::vector<std::vector<int64_t>> forecasts;
    for (int ahead = 0; ahead < 8; ++ahead) forecasts.push_back(sampler->Forecast(first, ahead));
    for (const std::vector<int64_t>& forecast : forecasts) {
      EXPECT_EQ(sampler->Share(Must(manager.StartStep())).indices, forecast);
      ASSERT_TRUE(Must(manager.Commit()).committed);
    }
  });
}

}  // namespace
}  // namespace stayline::test
