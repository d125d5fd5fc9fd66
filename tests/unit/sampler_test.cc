#include <algorithm>
#include <numeric>
#include <random>

#include "sampler/permutation.h"
#include "sampler/position.h"
#include "tests/support/matchers.h"

namespace stayline {
namespace {

using test::Fails;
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

TEST(Position, DealsWhatWasHandedBackFirst) {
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
      ASSERT_EQ(test::Must(Position::Decode(position.Encode())), position);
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

}  // namespace
}  // namespace stayline
