// How each operation is put together from NCCL's calls and our kernels. All ranks have to make the
// same calls, so every choice here rests on what all of them know: the descriptors. A collective
// that was predicted has none, and always takes the form of IsOneCall.

#ifndef STAYLINE_BACKENDS_NCCL_ALGORITHMS_H_
#define STAYLINE_BACKENDS_NCCL_ALGORITHMS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "backends/nccl/library.h"
#include "device/gpu.h"
#include "group/descriptor.h"
#include "group/shape.h"

namespace stayline::nccl {

// A rank's stream and its NCCL communicator.
class Queue {
 public:
  virtual Gpu& gpu() const = 0;
  virtual void* stream() const = 0;
  virtual int rank() const = 0;

  // Returns when those of `calls` that have elements are on the stream.
  virtual absl::Status Issue(std::span<const Call> calls) = 0;

  // Device memory, enough for the inputs of one slice.
  virtual absl::StatusOr<MutableBytes> Scratch() = 0;
  // More of it, for rare cases: it stays allocated.
  virtual absl::StatusOr<std::byte*> Spare(size_t bytes) = 0;
  // One number in device memory.
  virtual int64_t* counter() const = 0;

 protected:
  ~Queue() = default;
};

// An operation that the ranks have agreed on, or one slice of it.
struct Launch {
  Queue& queue;
  const Operation& operation;
  const Operands& operands;
  std::span<const Descriptor> descriptors;  // Of all ranks. None for a message, or if predicted.
  // NCCL gets the buffers for each rank as one. They are equally long, and unless the collective
  // was predicted they are one run of memory on every rank.
  bool contiguous = false;
};

// In moves.cc. A message has a communicator of two, in which the sender is rank 0.
absl::Status LaunchMove(const Launch& launch);
// Each rank's part of `parts` goes to the same place on all others.
absl::Status ShareParts(Queue& queue, const Buffer& own, const Buffers& parts);

// In reductions.cc.
absl::Status LaunchReduction(const Launch& launch);
// Whether NCCL can do this collective in one call, given contiguous buffers.
bool IsOneCall(std::span<const Descriptor> descriptors);

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_ALGORITHMS_H_
