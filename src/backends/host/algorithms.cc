// The choice of an algorithm. All ranks make it alike, from what their descriptors have in common.
//
//   ranks                             little data          much data
//   up to kFanOut                     between all pairs    between all pairs
//   the same, in two tiers of hosts   between all pairs    the butterfly
//   more                              through the root     the butterfly
//
// Exchanges with much data, and the quantised all-reduce, are always between all pairs.

#include "backends/host/algorithms.h"

#include "base/status.h"
#include "group/alone.h"

namespace stayline::host {
namespace {

// What the root takes in, and what it and each rank below it send to each child.
constexpr size_t kMostUp = 1 << 20;
constexpr size_t kMostDown = 128 << 10;

bool FitsThroughRoot(const Context& context, const Operation& operation, size_t bytes) {
  const size_t up = IsReduction(operation.kind) ? bytes * context.roster().size() : bytes;
  // Only the ranks that have much to move would cut an exchange into slices.
  const bool cut = IsExchange(operation.kind) &&
                   std::ranges::any_of(context.descriptors(), &Descriptor::wants_slices);
  return up <= kMostUp && bytes <= kMostDown && !cut;
}

absl::Status RunBetweenAllPairs(Context& context, const Operation& operation,
                                const Operands& operands) {
  switch (operation.kind) {
    case OpKind::kAllReduce:
      return AllReduce(context, operands);
    case OpKind::kReduce:
      return Reduce(context, operands, operation.root);
    case OpKind::kReduceScatter:
      return ReduceScatter(context, operands);
    case OpKind::kBroadcast:
      return Broadcast(context, operands, operation.root);
    case OpKind::kAllGather:
      return AllGather(context, operands);
    default:
      return Exchange(context, operation, operands);
  }
}

}  // namespace

absl::Status RunAlgorithm(Context& context, const Operation& operation, const Operands& operands,
                          uint64_t total_bytes) {
  if (context.roster().size() == 1) {
    ComputeAlone(operation, operands);
    return absl::OkStatus();
  }
  if (operation.kind == OpKind::kBarrier) {
    RETURN_IF_ERROR(context.Agree());
    return context.mesh().Flush();
  }
  if (operation.quantized) return QuantizedAllReduce(context, operands);

  const Topology& topology = context.topology();
  if (topology.flat && !topology.two_tiers) return RunBetweenAllPairs(context, operation, operands);
  const bool exchange = IsExchange(operation.kind);
  const size_t bytes =
      exchange ? total_bytes : std::max(TotalBytes(operands.inputs), TotalBytes(operands.outputs));
  if (!topology.flat && FitsThroughRoot(context, operation, bytes)) {
    return RunThroughRoot(context, operation, operands);
  }
  if (exchange || (topology.flat && bytes <= kMostDown)) {
    return RunBetweenAllPairs(context, operation, operands);
  }
  return RunButterfly(context, operation, operands);
}

}  // namespace stayline::host
