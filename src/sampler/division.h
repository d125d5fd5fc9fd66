// How the samples of a step are divided among members and cut into batches, at its start and again
// when a share is made up. All here counts along the step's samples, from 0.

#ifndef STAYLINE_SAMPLER_DIVISION_H_
#define STAYLINE_SAMPLER_DIVISION_H_

#include <cstdint>
#include <span>
#include <vector>

#include "stayline/sampler.h"

namespace stayline {

// How many of `count` items each takes, so that at these speeds the last is done as early as can
// be. Each takes `least`, or an even share if that is smaller.
std::vector<int64_t> Apportion(int64_t count, std::span<const int> speeds, int64_t least = 1);

// Cuts `items` into batches of the size `fixed`; or if that is 0 into as few as have at most `most`
// each, alike in size. With neither there is one batch.
struct Cutter {
  std::vector<IndexRange> Cut(IndexRange items) const;

  int64_t fixed = 0;
  int64_t most = 0;
  int64_t least = 1;  // Of the samples that DealFinely gives to a member, if it gives any.
};

// A member that can take more work, and the batches that it is given.
struct Taker {
  int speed = 1;
  std::vector<IndexRange> batches = {};
};

// Gives out `batches` as they are.
void DealWhole(std::span<const IndexRange> batches, std::span<Taker> takers);
// Gives out the samples of `ranges`, in batches of any size that `cutter` allows.
void DealFinely(std::span<const IndexRange> ranges, const Cutter& cutter, std::span<Taker> takers);

// What is left of the first `count` items without those in `taken`, which do not overlap.
std::vector<IndexRange> Complement(int64_t count, std::vector<IndexRange> taken);

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_DIVISION_H_
