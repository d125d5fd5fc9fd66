// A Feistel network permutes the numbers of an even count of bits. Applied again and again until
// the result is below `size`, it permutes just those; that takes under four tries on average.

#include "sampler/permutation.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/hash.h"

namespace stayline {

Permutation::Permutation(int64_t size, uint64_t seed, int64_t epoch)
    : size_(size),
      key_(Hash(BytesOf(epoch), seed)),
      half_bits_(std::max(1, (static_cast<int>(std::bit_width(size_ - 1)) + 1) / 2)) {}

int64_t Permutation::At(int64_t position) const {
  constexpr uint64_t kRounds = 6;
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  auto value = static_cast<uint64_t>(position);
  do {
    uint64_t left = value >> half_bits_;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t input = (right * kRounds) + round;
      left = std::exchange(right, left ^ (Hash(BytesOf(input), key_) & mask));
    }
    value = (left << half_bits_) | right;
  } while (value >= size_);
  return static_cast<int64_t>(value);
}

}  // namespace stayline
