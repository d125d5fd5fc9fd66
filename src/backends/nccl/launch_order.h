// NCCL's kernels wait for each other on the GPU, so ranks that launch on two communicators in
// opposite orders may deadlock. As in PyTorch, the common order is the program's: the collectives
// of all groups on one GPU are launched in the order in which they were submitted.

#ifndef STAYLINE_BACKENDS_NCCL_LAUNCH_ORDER_H_
#define STAYLINE_BACKENDS_NCCL_LAUNCH_ORDER_H_

#include <cstdint>

#include "device/gpu.h"

namespace stayline::nccl {

// A place at the end of that order. Thread-safe.
class LaunchTurn {
 public:
  explicit LaunchTurn(const Gpu& gpu);
  LaunchTurn(const LaunchTurn&) = delete;
  LaunchTurn& operator=(const LaunchTurn&) = delete;
  ~LaunchTurn() { Pass(); }

  // Whether all earlier turns have been passed.
  bool due() const;
  // The operation has been launched, or never will be.
  void Pass() const;

 private:
  const int gpu_;
  uint64_t number_;
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_LAUNCH_ORDER_H_
