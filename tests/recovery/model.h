// A stand-in for a model, in integers. Its state depends on exactly which samples went into which
// step, so one sample lost, repeated or moved changes the digest for good.

#ifndef STAYLINE_TESTS_RECOVERY_MODEL_H_
#define STAYLINE_TESTS_RECOVERY_MODEL_H_

#include <cstdint>
#include <span>
#include <vector>

#include "base/hash.h"

namespace stayline::test {

struct Model {
  static constexpr int64_t kSamples = 103;
  static constexpr int64_t kBatch = 16;

  explicit Model(size_t words) : state(words) {}

  static uint64_t Gradient(std::span<const int64_t> samples) {
    uint64_t sum = 0;
    for (const int64_t& sample : samples) sum += Hash(BytesOf(sample));
    return sum;
  }

  void Apply(int64_t step, uint64_t gradient) {
    state[0] = Hash(BytesOf(gradient), state[0]);
    // The rest is ballast for healing: a fresh replica has none of it.
    for (size_t i = 1; step == 0 && i < state.size(); ++i) state[i] = state[0] + i;
  }

  uint64_t Digest() const { return Hash(std::as_bytes(std::span(state))); }

  std::vector<uint64_t> state;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_RECOVERY_MODEL_H_
