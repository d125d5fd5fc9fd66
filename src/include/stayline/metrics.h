// Single numbers across a group, for logging and validation.

#ifndef STAYLINE_METRICS_H_
#define STAYLINE_METRICS_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "stayline/process_group.h"

namespace stayline {

// Each method but rank and size is a blocking collective, and every rank gets the same answer. A
// failure is reported even by a group that swallows errors.
class Metrics {
 public:
  // With no group, or one that was never configured, the process is alone; so the same code serves
  // a run on one machine.
  explicit Metrics(std::shared_ptr<ProcessGroup> group = nullptr);

  Rank rank() const { return group_->rank(); }
  int size() const { return group_->size(); }
  absl::Status Barrier() const { return Run(Operation::Barrier()); }

  // T is an integer or floating-point type, the same on every rank.
  template <typename T>
  absl::StatusOr<T> Sum(T value) const {
    return Reduce(value, ReduceOp::kSum);
  }
  template <typename T>
  absl::StatusOr<T> Min(T value) const {
    return Reduce(value, ReduceOp::kMin);
  }
  template <typename T>
  absl::StatusOr<T> Max(T value) const {
    return Reduce(value, ReduceOp::kMax);
  }
  template <typename T>
  absl::StatusOr<T> Product(T value) const {
    return Reduce(value, ReduceOp::kProduct);
  }

  // Each rank counts once.
  absl::StatusOr<double> Mean(double value) const { return WeightedMean(value, 1); }

  // The mean over all samples, given this rank's mean over its `samples`. The value of a rank with
  // no samples is ignored, NaN or not. If no rank has any, the result is NaN.
  absl::StatusOr<double> WeightedMean(double mean, int64_t samples) const;

 private:
  template <typename T>
  absl::StatusOr<T> Reduce(T value, ReduceOp op) const {
    absl::Status status = Run(Operation::AllReduce(Buffer::Of(&value, 1), op));
    if (!status.ok()) return status;
    return value;
  }

  absl::Status Run(Operation operation) const;

  std::shared_ptr<ProcessGroup> group_;
};

}  // namespace stayline

#endif  // STAYLINE_METRICS_H_
