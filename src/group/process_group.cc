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

absl::Status ProcessGroup::Reduce(Buffer buffer, Rank root, ReduceOp op) {
  return Run(Operation::Reduce(buffer, root, op));
}

absl::Status ProcessGroup::ReduceScatter(PerRank inputs, Buffer output, ReduceOp op) {
  return Run(Operation::ReduceScatter(std::move(inputs), output, op));
}

absl::Status ProcessGroup::Broadcast(Buffer buffer, Rank root) {
  return Run(Operation::Broadcast(buffer, root));
}

absl::Status ProcessGroup::AllGather(Buffer input, PerRank outputs) {
  return Run(Operation::AllGather(input, std::move(outputs)));
}

absl::Status ProcessGroup::Gather(Buffer input, PerRank outputs, Rank root) {
  return Run(Operation::Gather(input, std::move(outputs), root));
}

absl::Status ProcessGroup::Scatter(PerRank inputs, Buffer output, Rank root) {
  return Run(Operation::Scatter(std::move(inputs), output, root));
}

absl::Status ProcessGroup::AllToAll(PerRank inputs, PerRank outputs) {
  return Run(Operation::AllToAll(std::move(inputs), std::move(outputs)));
}

absl::Status ProcessGroup::Barrier() { return Run(Operation::Barrier()); }

absl::Status ProcessGroup::Send(Buffer input, Rank to, int64_t tag) {
  return Run(Operation::Send(input, to, tag));
}

absl::Status ProcessGroup::Recv(Buffer output, Rank from, int64_t tag) {
  return Run(Operation::Recv(output, from, tag));
}

}  // namespace stayline
