// The order of an epoch's samples, for SampleAssigner.

#ifndef STAYLINE_SAMPLER_PERMUTATION_H_
#define STAYLINE_SAMPLER_PERMUTATION_H_

#include <cstdint>

namespace stayline {

// A shuffled order of 0 to size - 1 that takes no memory, so that any position can be looked up at
// once. It is the same on every machine, and saved positions depend on it staying so.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t seed, int64_t epoch);

  int64_t At(int64_t position) const;

 private:
  uint64_t size_;
  uint64_t key_;
  int half_bits_;
};

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_PERMUTATION_H_
