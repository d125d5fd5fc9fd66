// Each operation against a serial reference.

#include <algorithm>

#include "tests/support/groups.h"

namespace stayline::test {
namespace {

float Input(int rank, size_t index) { return 1 / static_cast<float>(3 + rank + (index % 101)); }

TEST(Operations, GiveTheBitsOfASerialLoop) {
  for (const Wiring wiring : {Wiring::kSharedMemory, Wiring::kTcp, Wiring::kMixed}) {
    for (const int size : {1, 2, 3, 5}) {
      const Groups groups(size, wiring);
      groups.Configure();
      groups.Run([&](ProcessGroup& group, int rank) {
        for (const size_t count : {0, 1, 17, 16385, 400'003}) {
          std::vector<float> own(count);
          std::vector<float> all(count * size);
          std::vector<float> sum(count);
          for (size_t i = 0; i < all.size(); ++i)
            all[i] = Input(static_cast<int>(i / count), i % count);
          for (size_t i = 0; i < all.size(); ++i) sum[i % count] += all[i];
          std::copy_n(all.begin() + (rank * count), count, own.begin());

          std::vector<float> gathered(all.size());
          ASSERT_OK(group.AllGather(Buffer::Of(own), Buffer::Of(gathered)));
          EXPECT_TRUE(gathered == all);
          ASSERT_OK(group.AllReduce(Buffer::Of(own)));
          EXPECT_TRUE(own == sum);
          if (rank != 0) std::ranges::fill(own, 0);
          ASSERT_OK(group.Broadcast(Buffer::Of(own), Rank(0)));
          EXPECT_TRUE(own == sum);
        }
      });
    }
  }
}

}  // namespace
}  // namespace stayline::test
