// Operations that only move data, which NCCL gets as bytes. Its own all-gather takes one buffer in
// equal parts; any other becomes a group of broadcasts. An exchange is a group of sends and
// receives.

#include <array>
#include <vector>

#include "backends/nccl/algorithms.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline::nccl {
namespace {

absl::Status Exchange(const Launch& launch) {
  Queue& queue = launch.queue;
  const int size = static_cast<int>(launch.descriptors.size());
  auto [inputs, outputs] = ForEveryPair(launch.operands, launch.operation, size);
  // NCCL cannot send from memory that it receives into.
  if (SwapsInPlace(launch.operands)) {
    ASSIGN_OR_RETURN(MutableBytes room, queue.Scratch());
    for (Buffer& input : inputs) {
      RETURN_IF_ERROR(queue.gpu().Copy(room.data(), input.data, input.bytes(), queue.stream()));
      input.data = room.data();
      room = room.subspan(input.bytes());
    }
  }
  std::vector<Call> calls;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == queue.rank()) continue;
    calls.push_back({OpKind::kSend, inputs[peer].data, nullptr, inputs[peer].bytes(), peer});
    calls.push_back({OpKind::kRecv, nullptr, outputs[peer].data, outputs[peer].bytes(), peer});
  }
  RETURN_IF_ERROR(queue.Issue(calls));
  const Buffer& own = inputs[queue.rank()];
  return queue.gpu().Copy(outputs[queue.rank()].data, own.data, own.bytes(), queue.stream());
}

absl::Status GatherIntoSpare(Queue& queue, const Buffer& own, const Buffers& outputs) {
  const size_t bytes = own.bytes();
  ASSIGN_OR_RETURN(std::byte* const spare, queue.Spare(bytes * outputs.size()));
  RETURN_IF_ERROR(queue.Issue(std::array{Call{OpKind::kAllGather, own.data, spare, bytes}}));
  for (size_t i = 0; i < outputs.size(); ++i) {
    RETURN_IF_ERROR(queue.gpu().Copy(outputs[i].data, spare + (i * bytes), bytes, queue.stream()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ShareParts(Queue& queue, const Buffer& own, const Buffers& parts) {
  std::vector<Call> calls;
  for (int root = 0; root < std::ssize(parts); ++root) {
    const Buffer& part = parts[root];
    calls.push_back({OpKind::kBroadcast, root == queue.rank() ? own.data : part.data, part.data,
                     part.bytes(), root});
  }
  return queue.Issue(calls);
}

absl::Status LaunchMove(const Launch& launch) {
  const OpKind kind = launch.operation.kind;
  if (IsExchange(kind)) return Exchange(launch);
  const Buffer first = launch.operands.any();  // The input, if this rank has one.
  const Buffers& outputs = launch.operands.outputs;
  if (kind == OpKind::kAllGather && !launch.contiguous) {
    return ShareParts(launch.queue, first, outputs);
  }
  if (!IsOneRun(outputs)) return GatherIntoSpare(launch.queue, first, outputs);
  const int root = IsPointToPoint(kind) ? 1 - launch.queue.rank() : launch.operation.root.value();
  return launch.queue.Issue(std::array{
      Call{kind, first.data, outputs.empty() ? nullptr : outputs[0].data, first.bytes(), root}});
}

}  // namespace stayline::nccl
