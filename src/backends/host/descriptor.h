#ifndef STAYLINE_BACKENDS_HOST_DESCRIPTOR_H_
#define STAYLINE_BACKENDS_HOST_DESCRIPTOR_H_

#include <array>
#include <cstdint>
#include <string>

#include "stayline/operation.h"

namespace stayline::host {

// Opens each operation on each channel. It says what was asked for, not how it will be done, so
// that ranks which disagree find out before any of them reads a byte of data.
struct Descriptor {
  uint64_t sequence = 0;  // Operations before this one on the communicator.
  uint64_t count = 0;     // Elements in the result.
  uint64_t split = 0;     // A hash of each rank's share of them.
  int32_t root = 0;
  OpKind kind = OpKind::kBarrier;
  DType dtype = DType::kFloat32;
  ReduceOp reduce_op = ReduceOp::kSum;
  std::array<uint8_t, 33> unused = {};  // Zeros, up to a cache line.

  // `operation` is valid for a group of `size`.
  static Descriptor Of(const Operation& operation, uint64_t sequence, int size);

  friend bool operator==(const Descriptor&, const Descriptor&) = default;
};

// The first difference between two descriptors: what it is in, and each one's value.
struct Difference {
  std::string subject;
  std::string ours;
  std::string theirs;
};
Difference Compare(const Descriptor& ours, const Descriptor& theirs);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_DESCRIPTOR_H_
