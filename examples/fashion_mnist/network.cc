#include "examples/fashion_mnist/network.h"

#include <cmath>
#include <random>
#include <type_traits>

#include "Eigen/Core"

namespace fashion_mnist {
namespace {

constexpr int kHidden = 128;
constexpr int kParameters = (kHidden * (kPixels + 1)) + (kClasses * (kHidden + 1));
constexpr double kMomentum = 0.9;

// A column is a sample.
template <typename Real>
using Matrix = Eigen::Matrix<Real, Eigen::Dynamic, Eigen::Dynamic>;

// The two layers within a vector of parameters. The last column of each is its bias.
template <typename Number>
struct Layers {
  using Plain = Matrix<std::remove_const_t<Number>>;
  using View = Eigen::Map<std::conditional_t<std::is_const_v<Number>, const Plain, Plain>>;

  explicit Layers(Number* parameters)
      : first(parameters, kHidden, kPixels + 1),
        second(parameters + first.size(), kClasses, kHidden + 1) {}

  View first;
  View second;
};

// The forward pass. The last row of each layer's input is 1, to meet the bias.
template <typename Real>
struct Pass {
  Pass(const Layers<const Real>& layers, const Images& images, std::span<const int64_t> indices)
      : input(kPixels + 1, indices.size()), hidden(kHidden + 1, indices.size()) {
    using Picture = Eigen::Map<const Eigen::Array<uint8_t, kPixels, 1>>;
    for (Eigen::Index i = 0; i < input.cols(); ++i) {
      const Picture picture(images.image(indices[i]).data());
      input.col(i).head(kPixels) = picture.cast<Real>() / Real(255) - Real(0.3);
    }
    input.row(kPixels).setOnes();
    hidden.topRows(kHidden) = (layers.first * input).cwiseMax(Real(0));
    hidden.row(kHidden).setOnes();

    slope = layers.second * hidden;
    for (Eigen::Index i = 0; i < slope.cols(); ++i) {
      const int label = images.labels[indices[i]];
      auto column = slope.col(i).array();
      Eigen::Index guess = 0;
      column -= column.maxCoeff(&guess);
      const Real log_sum = std::log(column.exp().sum());
      score.loss += log_sum - column(label);
      score.correct += guess == label ? 1 : 0;
      column = (column - log_sum).exp();
      column(label) -= 1;
    }
  }

  Matrix<Real> input;
  Matrix<Real> hidden;
  Matrix<Real> slope;  // Of the cross-entropy loss, with respect to the logits.
  Score score;
};

}  // namespace

template <typename Real>
Network<Real>::Network(uint64_t seed) : weights_(kParameters), momentum_(kParameters) {
  std::mt19937_64 random(seed);
  Layers<Real> layers(weights_.data());
  for (auto* layer : {&layers.first, &layers.second}) {
    const Eigen::Index inputs = layer->cols() - 1;
    const double bound = std::sqrt(3.0 / static_cast<double>(inputs));
    std::uniform_real_distribution<double> uniform(-bound, bound);
    for (Real& weight : std::span(layer->data(), layer->rows() * inputs)) {
      weight = static_cast<Real>(uniform(random));
    }
  }
}

template <typename Real>
Score Network<Real>::Evaluate(const Images& images, std::span<const int64_t> indices) const {
  return Pass<Real>(Layers<const Real>(weights_.data()), images, indices).score;
}

template <typename Real>
Score Network<Real>::AddGradients(const Images& images, std::span<const int64_t> indices,
                                  std::span<Real> gradient) const {
  const Layers<const Real> layers(weights_.data());
  const Pass<Real> pass(layers, images, indices);
  Matrix<Real> hidden_slope = layers.second.leftCols(kHidden).transpose() * pass.slope;
  hidden_slope = (pass.hidden.topRows(kHidden).array() > 0).select(hidden_slope, Real(0));
  Layers<Real> sums(gradient.data());
  sums.second.noalias() += pass.slope * pass.hidden.transpose();
  sums.first.noalias() += hidden_slope * pass.input.transpose();
  return pass.score;
}

template <typename Real>
void Network<Real>::Update(std::span<const Real> mean_gradient, double learning_rate) {
  for (size_t i = 0; i < weights_.size(); ++i) {
    momentum_[i] = (static_cast<Real>(kMomentum) * momentum_[i]) + mean_gradient[i];
    weights_[i] -= static_cast<Real>(learning_rate) * momentum_[i];
  }
}

template class Network<float>;
template class Network<double>;

}  // namespace fashion_mnist
