#include "backends/host/algorithms.h"

#include "group/alone.h"

namespace stayline::host {

absl::Status RunAlgorithm(Mesh& mesh, const Operation& operation, const Operands& operands) {
  if (mesh.roster().size() == 1) {
    ComputeAlone(operation, operands);
    return absl::OkStatus();
  }
  switch (operation.kind) {
    case OpKind::kAllReduce:
      return operation.quantized ? QuantizedAllReduce(mesh, operands) : AllReduce(mesh, operands);
    case OpKind::kReduce:
      return Reduce(mesh, operands, operation.root);
    case OpKind::kReduceScatter:
      return ReduceScatter(mesh, operands);
    case OpKind::kBroadcast:
      return Broadcast(mesh, operands, operation.root);
    case OpKind::kAllGather:
      return AllGather(mesh, operands);
    case OpKind::kGather:
    case OpKind::kScatter:
    case OpKind::kAllToAll:
      return Exchange(mesh, operation, operands);
    default:
      return mesh.Flush();  // The exchange of descriptors is a barrier.
  }
}

}  // namespace stayline::host
