#include "backends/nccl/predictor.h"

#include <algorithm>

namespace stayline::nccl {

bool Predictor::Observe(uint64_t collective) {
  const bool predicted = next_ < past_.size() && past_[next_] == collective;
  past_.push_back(collective);
  const bool forgets = past_.size() > 3 * kMemory;
  if (forgets) past_.erase(past_.begin(), past_.begin() + kMemory);
  next_ = predicted && !forgets ? next_ + 1 : AfterLongestMatch();
  return predicted && allowed_.contains(collective);
}

void Predictor::Allow(uint64_t collective) {
  if (allowed_.size() > kMemory) allowed_.clear();
  allowed_.insert(collective);
}

// The Z algorithm, run backwards: `lengths[shift]` is how far the past agrees with itself when it
// is moved by `shift`. It takes linear time.
size_t Predictor::AfterLongestMatch() const {
  const size_t size = past_.size();
  const auto back = [&](size_t steps) { return past_[size - 1 - steps]; };
  std::vector<size_t> lengths(size);
  size_t best = 0;
  for (size_t shift = 1, from = 0, to = 0; shift < size; ++shift) {
    size_t length = shift < to ? std::min(to - shift, lengths[shift - from]) : 0;
    while (shift + length < size && back(length) == back(shift + length)) ++length;
    if (shift + length > to) {
      from = shift;
      to = shift + length;
    }
    lengths[shift] = length;
    if (length > lengths[best]) best = shift;
  }
  return size - best;
}

}  // namespace stayline::nccl
