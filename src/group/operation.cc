#include "stayline/operation.h"

#include <utility>

namespace stayline {

const char* Name(OpKind kind) {
  switch (kind) {
    case OpKind::kBarrier:
      return "barrier";
    case OpKind::kAllReduce:
      return "all_reduce";
    case OpKind::kBroadcast:
      return "broadcast";
    case OpKind::kAllGather:
      return "all_gather";
  }
  return "an unknown operation";
}

Operation Operation::AllReduce(Buffer buffer, ReduceOp op) { return AllReduce(buffer, buffer, op); }

Operation Operation::AllReduce(Buffer input, Buffer output, ReduceOp op) {
  return {.kind = OpKind::kAllReduce, .inputs = {input}, .outputs = {output}, .reduce_op = op};
}

Operation Operation::Broadcast(Buffer buffer, Rank root) {
  return {.kind = OpKind::kBroadcast, .inputs = {buffer}, .outputs = {buffer}, .root = root};
}

Operation Operation::AllGather(Buffer input, Buffer output) {
  return AllGather(input, std::vector{output});
}

Operation Operation::AllGather(Buffer input, std::vector<Buffer> outputs) {
  return {.kind = OpKind::kAllGather, .inputs = {input}, .outputs = std::move(outputs)};
}

Operation Operation::Barrier() { return {.kind = OpKind::kBarrier}; }

}  // namespace stayline
