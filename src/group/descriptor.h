// How both backends find out that ranks disagree about an operation.

#ifndef STAYLINE_GROUP_DESCRIPTOR_H_
#define STAYLINE_GROUP_DESCRIPTOR_H_

#include <cstdint>
#include <optional>
#include <string>

#include "group/shape.h"
#include "stayline/operation.h"

namespace stayline {

// What a rank asked for, without the data and whatever the algorithm. One opens each operation on
// each channel, so ranks that disagree find out before any of them reads a byte of data. It is sent
// as it is, and fills a cache line.
struct Descriptor {
  int64_t sequence = 0;  // Collectives before this one on the communicator; or a message's tag.
  uint64_t count = 0;    // Elements in the largest of this rank's sides.
  uint64_t split = 0;    // A hash of each rank's share of them, where all ranks know that.
  int64_t weight = 0;    // The weight and the scale may differ between ranks.
  uint64_t scale_bits = 0;
  int32_t root = 0;
  uint32_t element_size = 0;
  OpKind kind = OpKind::kBarrier;
  DType dtype = DType::kFloat32;
  ReduceOp reduce_op = ReduceOp::kSum;
  // The flags are not bools, for a peer may send any byte.
  uint8_t over_nccl = 0;  // No data follows.
  uint8_t quantized = 0;
  // These two may differ between ranks. If any wants slices, all cut the operation into them.
  uint8_t wants_slices = 0;
  uint8_t scattered = 0;  // The buffers for each rank are not equal parts of one run of memory.
  uint8_t topic = 0;      // Of a message: 0 for the program's, else one of a backend's own.
  uint32_t round_trip_us = 0;  // To the rank's farthest peer, where the algorithm depends on it.
  uint32_t unused = 0;

  static Descriptor Of(const Operation& operation, const Operands& operands, int64_t sequence);

  // A hash of all that Compare looks at, but the sequence.
  uint64_t Fingerprint() const;

  // The elements as a buffer without memory.
  Buffer shape() const { return {.count = count, .dtype = dtype, .raw_size = element_size}; }

  // The shape as errors name it, such as "float32[8]" or "float32[8] on a GPU".
  std::string Payload() const;

  // For instance "all_reduce #7 float32[1024] SUM" or "send float32[8] to rank 1, tag 5".
  std::string ToString() const;
};

// The first way in which two ranks' collectives do not match: what it is in, and each one's value.
struct Difference {
  std::string subject;
  std::string ours;
  std::string theirs;
};
std::optional<Difference> Compare(const Descriptor& ours, const Descriptor& theirs);

}  // namespace stayline

#endif  // STAYLINE_GROUP_DESCRIPTOR_H_
