#include "stayline/process_group.h"

#include <utility>

namespace stayline {

absl::Status ProcessGroup::Run(Operation operation) {
  operation.blocking = true;
  return Submit(std::move(operation)).Wait();
}

absl::Status ProcessGroup::AllReduce(Buffer buffer, ReduceOp op) {
  return Run(Operation::AllReduce(buffer, op));
}

absl::Status ProcessGroup::Broadcast(Buffer buffer, Rank root) {
  return Run(Operation::Broadcast(buffer, root));
}

absl::Status ProcessGroup::AllGather(Buffer input, Buffer output) {
  return Run(Operation::AllGather(input, output));
}

absl::Status ProcessGroup::Barrier() { return Run(Operation::Barrier()); }

}  // namespace stayline
