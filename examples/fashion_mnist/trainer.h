// The fault-tolerant training loop.

#ifndef STAYLINE_EXAMPLES_FASHION_MNIST_TRAINER_H_
#define STAYLINE_EXAMPLES_FASHION_MNIST_TRAINER_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "examples/fashion_mnist/dataset.h"
#include "examples/fashion_mnist/faults.h"
#include "stayline/manager.h"

namespace fashion_mnist {

struct Options {
  int64_t steps = 1500;
  uint64_t seed = 1;
  bool float64 = false;
  absl::Duration min_step;  // Stands in for a heavier model.
  Faults faults;
};

struct Report {
  int64_t step = 0;
  double test_loss = 0;
  double test_accuracy = 0;
  std::string weights_hash;
};

// Trains as one replica of `manager`'s job, and finishes the job.
absl::StatusOr<Report> Train(stayline::Manager& manager, const Dataset& data,
                             const Options& options);

}  // namespace fashion_mnist

#endif  // STAYLINE_EXAMPLES_FASHION_MNIST_TRAINER_H_
