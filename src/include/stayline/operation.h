// A collective operation as a value.

#ifndef STAYLINE_OPERATION_H_
#define STAYLINE_OPERATION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"

#include "stayline/buffer.h"
#include "stayline/ids.h"

namespace stayline {

// The numbers are part of the wire format.
enum class OpKind : uint8_t { kBarrier = 0, kAllReduce = 1, kBroadcast = 2, kAllGather = 3 };

// For instance "all_reduce".
const char* Name(OpKind kind);

// Make one with a factory, adjust its options, and give it to ProcessGroup::Submit or Run. Leave
// its buffers alone until its Work is done. The outputs of a failed operation are undefined.
struct Operation {
  // Every rank ends with the same bits: the ranks' elements, combined in rank order.
  static Operation AllReduce(Buffer buffer, ReduceOp op = ReduceOp::kSum);
  static Operation AllReduce(Buffer input, Buffer output, ReduceOp op = ReduceOp::kSum);

  // Every rank ends with the root's elements.
  static Operation Broadcast(Buffer buffer, Rank root);

  // Every rank ends with all inputs: end to end in `output`, or one in each of `outputs`, whose
  // sizes may differ. The input may be this rank's own part of the output.
  static Operation AllGather(Buffer input, Buffer output);
  static Operation AllGather(Buffer input, std::vector<Buffer> outputs);

  // Ends once every rank has begun it.
  static Operation Barrier();

  OpKind kind = OpKind::kBarrier;
  std::vector<Buffer> inputs = {};
  std::vector<Buffer> outputs = {};
  ReduceOp reduce_op = ReduceOp::kSum;
  Rank root = {};

  // Replaces the group's timeout. It counts from when the operations before this one have ended.
  std::optional<absl::Duration> timeout = {};

  // Released once nothing can touch the buffers, which a Wait that times out does not imply.
  std::shared_ptr<void> keep_alive = {};

  // The caller is going to wait, so Submit may run the operation on the calling thread.
  bool blocking = false;
};

}  // namespace stayline

#endif  // STAYLINE_OPERATION_H_
