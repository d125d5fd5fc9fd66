// Faults that the example inflicts on itself when asked to, to show what becomes of them. A real
// trainer has none of this.

#ifndef STAYLINE_EXAMPLES_FASHION_MNIST_FAULTS_H_
#define STAYLINE_EXAMPLES_FASHION_MNIST_FAULTS_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "stayline/step.h"

namespace fashion_mnist {

// Each strikes the leader once, in the first step from the given one on that it can.
struct Faults {
  template <typename Real>
  void MaybeSpoilGradient(const stayline::StepInfo& step, std::vector<Real>& gradient) {
    if (IsDue(nan_at, step)) gradient.back() = std::numeric_limits<Real>::quiet_NaN();
  }

  // It takes three replicas to tell which is damaged.
  template <typename Real>
  void MaybeFlipBit(const stayline::StepInfo& step, std::vector<Real>& weights) {
    if (step.contributors.size() >= 3 && IsDue(flip_at, step)) weights.back() = -weights.back();
  }

  static bool IsDue(std::optional<int64_t>& at, const stayline::StepInfo& step) {
    if (!at.has_value() || step.number < *at) return false;
    at.reset();
    return step.is_leader;
  }

  std::optional<int64_t> nan_at;
  std::optional<int64_t> flip_at;
};

}  // namespace fashion_mnist

#endif  // STAYLINE_EXAMPLES_FASHION_MNIST_FAULTS_H_
