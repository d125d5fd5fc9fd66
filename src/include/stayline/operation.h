// An operation as a value.

#ifndef STAYLINE_OPERATION_H_
#define STAYLINE_OPERATION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/time.h"

#include "stayline/buffer.h"
#include "stayline/ids.h"

namespace stayline {

// The numbers are part of the wire format.
enum class OpKind : uint8_t {
  kBarrier = 0,
  kAllReduce = 1,
  kBroadcast = 2,
  kAllGather = 3,
  kReduce = 4,
  kGather = 5,
  kScatter = 6,
  kReduceScatter = 7,
  kAllToAll = 8,
  kSend = 9,
  kRecv = 10,
  kBatch = 11,
};

// For instance "all_reduce".
const char* Name(OpKind kind);

// One run of elements for each rank, in rank order. Any of them may be empty.
struct PerRank {
  PerRank() = default;
  // NOLINTBEGIN(google-explicit-constructor): each of these is the same thing said another way.
  // One buffer in equal parts.
  PerRank(Buffer whole) : buffers{whole} {}
  // A buffer for each rank.
  PerRank(std::vector<Buffer> list) : buffers(std::move(list)) {}
  // NOLINTEND(google-explicit-constructor)
  // One buffer in parts of these many elements.
  PerRank(Buffer whole, std::vector<size_t> split) : buffers{whole}, counts(std::move(split)) {}

  std::vector<Buffer> buffers;
  std::vector<size_t> counts;
};

// Make one with a factory, adjust its options, and give it to ProcessGroup::Submit or Run. Leave
// its buffers alone until its Work is done. They are all on the host, or all on one GPU. The
// outputs of a failed operation are undefined.
//
// To work in place, pass the same memory as this rank's own input and own output; for AllToAll, as
// the input and the output for any one rank. No other overlap with an output is allowed.
struct Operation {
  // Every rank ends with the same bits: the ranks' elements, combined in rank order; or, for much
  // data in a large group, in stages. docs/reference/collectives.md says when.
  static Operation AllReduce(Buffer buffer, ReduceOp op = ReduceOp::kSum);
  static Operation AllReduce(Buffer input, Buffer output, ReduceOp op = ReduceOp::kSum);

  // A kSum or kAvg of floats that sends 8 bits for each, and a scale for each block of 128. Every
  // rank ends with the same bits. With m the sum over the ranks of the greatest magnitude in a
  // block, each sum in that block is off by at most m / 127, apart from the rounding of its type. A
  // block with an infinity or a NaN on any rank becomes all NaN.
  static Operation QuantizedAllReduce(Buffer buffer, ReduceOp op = ReduceOp::kSum);

  // As AllReduce, but only the root's output is written, or needed.
  static Operation Reduce(Buffer buffer, Rank root, ReduceOp op = ReduceOp::kSum);
  static Operation Reduce(Buffer input, Buffer output, Rank root, ReduceOp op = ReduceOp::kSum);

  // Rank r ends with the reduction of every rank's input r.
  static Operation ReduceScatter(PerRank inputs, Buffer output, ReduceOp op = ReduceOp::kSum);

  // Every rank ends with the root's input. Only the root needs one.
  static Operation Broadcast(Buffer buffer, Rank root);
  static Operation Broadcast(Buffer input, Buffer output, Rank root);

  // Output r becomes rank r's input: on every rank, or on the root alone.
  static Operation AllGather(Buffer input, PerRank outputs);
  static Operation Gather(Buffer input, PerRank outputs, Rank root);

  // Rank r ends with the root's input r. Only the root needs inputs.
  static Operation Scatter(PerRank inputs, Buffer output, Rank root);

  // Input r of rank s becomes output s of rank r.
  static Operation AllToAll(PerRank inputs, PerRank outputs);

  // Ends once every rank has begun it.
  static Operation Barrier();

  // Between two different ranks. Messages with one tag match in the order of their submission. They
  // are not ordered with collectives or with other tags, and a send may end before it is received.
  static Operation Send(Buffer input, Rank to, int64_t tag = 0);
  static Operation Recv(Buffer output, Rank from, int64_t tag = 0);

  // Takes a message with that tag for which no Recv is waiting, from whichever rank has sent one,
  // and sets `*sender`, which is to be left alone like the buffer. It is kUnsupported for GPU
  // memory, and in a Baby group.
  static Operation RecvFromAny(Buffer output, Rank* sender, int64_t tag = 0);

  // Submits all of `operations` under one Work, or none if one of them is wrong. The batch's
  // timeout applies to those that have none. Batches do not nest. Sends and receives run beside the
  // other members, so they must not share memory that one of them writes; that is not checked.
  static Operation Batch(std::vector<Operation> operations);

  OpKind kind = OpKind::kBarrier;
  Buffer input = {};
  Buffer output = {};
  PerRank inputs = {};
  PerRank outputs = {};
  ReduceOp reduce_op = ReduceOp::kSum;
  Rank root = {};  // Or the other end of a send or a receive.
  int64_t tag = 0;
  Rank* sender = nullptr;  // Set in a RecvFromAny, which has no `root`.
  std::vector<Operation> batch = {};

  // This rank's factor in a kPremulSum. A whole number, if the elements are integers.
  double scale = 1;

  // How many samples this rank's input is the sum of, up to 2^48: kAvg divides by the total of the
  // ranks' weights. With 0, any reduction takes the operator's identity in place of this rank's
  // input.
  int64_t weight = 1;

  // Replaces the group's timeout. For a collective it counts from the end of the one before.
  std::optional<absl::Duration> timeout = {};

  // Released once nothing can touch the buffers, which a Wait that times out does not imply. The
  // thread that does so keeps later operations' deadlines: it must not be made to wait for a GPU.
  std::shared_ptr<void> keep_alive = {};
  // The buffers come from an allocator that reuses memory in stream order, as PyTorch's does. So
  // `keep_alive` is released as soon as Work::WaitOnStream has made a stream wait.
  bool stream_ordered = false;

  // The caller is going to wait, so Submit may run the operation on the calling thread.
  bool blocking = false;

  // Makes an AllReduce a QuantizedAllReduce.
  bool quantized = false;
};

}  // namespace stayline

#endif  // STAYLINE_OPERATION_H_
