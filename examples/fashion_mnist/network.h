// A network of 784 inputs, 128 hidden ReLU units and 10 outputs, trained by SGD with momentum.
// Nothing in it knows of Stayline.

#ifndef STAYLINE_EXAMPLES_FASHION_MNIST_NETWORK_H_
#define STAYLINE_EXAMPLES_FASHION_MNIST_NETWORK_H_

#include <cstdint>
#include <span>
#include <vector>

#include "examples/fashion_mnist/dataset.h"

namespace fashion_mnist {

// Sums over some samples.
struct Score {
  double loss = 0;
  double correct = 0;
};

// Real is float or double.
template <typename Real>
class Network {
 public:
  explicit Network(uint64_t seed);

  // All parameters in one vector, and their momentum in another.
  std::vector<Real>& weights() { return weights_; }
  std::vector<Real>& momentum() { return momentum_; }

  Score Evaluate(const Images& images, std::span<const int64_t> indices) const;

  // Also adds the samples' gradients to `gradient`, which is as long as weights().
  Score AddGradients(const Images& images, std::span<const int64_t> indices,
                     std::span<Real> gradient) const;

  void Update(std::span<const Real> mean_gradient, double learning_rate);

 private:
  std::vector<Real> weights_;
  std::vector<Real> momentum_;
};

}  // namespace fashion_mnist

#endif  // STAYLINE_EXAMPLES_FASHION_MNIST_NETWORK_H_
