#include "stayline/operation.h"

#include <array>

namespace stayline {

const char* Name(OpKind kind) {
  static constexpr std::array kNames = {"barrier",    "all_reduce", "broadcast", "all_gather",
                                        "reduce",     "gather",     "scatter",   "reduce_scatter",
                                        "all_to_all", "send",       "recv",      "batch"};
  const auto index = static_cast<size_t>(kind);
  return index < kNames.size() ? kNames[index] : "an unknown operation";
}

Operation Operation::AllReduce(Buffer buffer, ReduceOp op) { return AllReduce(buffer, buffer, op); }

Operation Operation::AllReduce(Buffer input, Buffer output, ReduceOp op) {
  return {.kind = OpKind::kAllReduce, .input = input, .output = output, .reduce_op = op};
}

Operation Operation::QuantizedAllReduce(Buffer buffer, ReduceOp op) {
  Operation operation = AllReduce(buffer, op);
  operation.quantized = true;
  return operation;
}

Operation Operation::Reduce(Buffer buffer, Rank root, ReduceOp op) {
  return Reduce(buffer, buffer, root, op);
}

Operation Operation::Reduce(Buffer input, Buffer output, Rank root, ReduceOp op) {
  return {.kind = OpKind::kReduce, .input = input, .output = output, .reduce_op = op, .root = root};
}

Operation Operation::ReduceScatter(PerRank inputs, Buffer output, ReduceOp op) {
  return {.kind = OpKind::kReduceScatter,
          .output = output,
          .inputs = std::move(inputs),
          .reduce_op = op};
}

Operation Operation::Broadcast(Buffer buffer, Rank root) { return Broadcast(buffer, buffer, root); }

Operation Operation::Broadcast(Buffer input, Buffer output, Rank root) {
  return {.kind = OpKind::kBroadcast, .input = input, .output = output, .root = root};
}

Operation Operation::AllGather(Buffer input, PerRank outputs) {
  return {.kind = OpKind::kAllGather, .input = input, .outputs = std::move(outputs)};
}

Operation Operation::Gather(Buffer input, PerRank outputs, Rank root) {
  return {.kind = OpKind::kGather, .input = input, .outputs = std::move(outputs), .root = root};
}

Operation Operation::Scatter(PerRank inputs, Buffer output, Rank root) {
  return {.kind = OpKind::kScatter, .output = output, .inputs = std::move(inputs), .root = root};
}

Operation Operation::AllToAll(PerRank inputs, PerRank outputs) {
  return {.kind = OpKind::kAllToAll, .inputs = std::move(inputs), .outputs = std::move(outputs)};
}

Operation Operation::Barrier() { return {.kind = OpKind::kBarrier}; }

Operation Operation::Send(Buffer input, Rank to, int64_t tag) {
  return {.kind = OpKind::kSend, .input = input, .root = to, .tag = tag};
}

Operation Operation::Recv(Buffer output, Rank from, int64_t tag) {
  return {.kind = OpKind::kRecv, .output = output, .root = from, .tag = tag};
}

Operation Operation::RecvFromAny(Buffer output, Rank* sender, int64_t tag) {
  return {.kind = OpKind::kRecv, .output = output, .root = Rank(-1), .tag = tag, .sender = sender};
}

Operation Operation::Batch(std::vector<Operation> operations) {
  return {.kind = OpKind::kBatch, .batch = std::move(operations)};
}

}  // namespace stayline
