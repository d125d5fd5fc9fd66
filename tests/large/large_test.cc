// Too big for the quick suite: these need 9 GiB of memory and 9,000 descriptors.

#include <sys/resource.h>

#include <algorithm>

#include "tests/support/groups.h"

namespace stayline::test {
namespace {

class Large : public testing::TestWithParam<Wiring> {};

INSTANTIATE_TEST_SUITE_P(, Large, testing::Values(Wiring::kSharedMemory, Wiring::kTcp),
                         [](const auto& wiring) { return Name(wiring.param); });

// Both the count and the bytes are past 2^32. The pattern's period does not divide that.
TEST_P(Large, ABufferAbove4GiB) {
  constexpr size_t kCount = (size_t{1} << 32) + 12'346;
  const Groups groups(2, GetParam());
  groups.Configure();
  groups.Run([](ProcessGroup& group, int rank) {
    std::vector<uint8_t> data(kCount);
    const Buffer all = Buffer::Of(data);
    const Buffer half = all.Slice(rank * kCount / 2, kCount / 2);
    const auto holds = [&data](int factor) {
      size_t wrong = 0;
      for (size_t i = 0; i < kCount; ++i) {
        wrong += data[i] != static_cast<uint8_t>(i % 251 * factor) ? 1 : 0;
      }
      return wrong == 0;
    };
    for (size_t i = 0; i < kCount && rank == 0; ++i) data[i] = static_cast<uint8_t>(i % 251);
    ASSERT_OK(group.Broadcast(all, Rank(0)));
    ASSERT_OK(group.AllReduce(all));
    EXPECT_TRUE(holds(2));
    ASSERT_OK(group.ReduceScatter(all, half));
    ASSERT_OK(group.AllGather(half, all));
    EXPECT_TRUE(holds(4));
    if (rank == 1) std::ranges::fill(data, 0);
    ASSERT_OK(rank == 0 ? group.Send(all, Rank(1)) : group.Recv(all, Rank(0)));
    EXPECT_TRUE(holds(4));
  });
}

TEST_P(Large, SixtyFourRanks) {
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  const Groups groups(64, GetParam());
  groups.Configure();
  groups.Run([](ProcessGroup& group, int rank) {
    for (const size_t count : {1, 3'000'001}) {
      std::vector<int> values(count, rank);
      ASSERT_OK(group.AllReduce(Buffer::Of(values)));
      EXPECT_EQ(std::ranges::count(values, 63 * 64 / 2), count);
    }
  });
}

}  // namespace
}  // namespace stayline::test
