// Collectives that only move data. Each sends straight from where the data is to where it is
// wanted, so it takes one message delay, and a sender moves its bytes once for each receiver.

#include "backends/host/algorithms.h"
#include "device/memory.h"
#include "group/shape.h"

namespace stayline::host {

absl::Status Broadcast(Mesh& mesh, const Operation& operation) {
  const Roster& roster = mesh.roster();
  if (roster.rank() == operation.root) {
    for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(operation.inputs[0]));
    Copy(operation.inputs[0], operation.outputs[0]);
  } else {
    mesh.Receive(operation.root, MemoryOf(operation.outputs[0]));
  }
  return mesh.Flush();
}

absl::Status AllGather(Mesh& mesh, const Operation& operation) {
  const Roster& roster = mesh.roster();
  for (const Rank peer : roster.peers()) {
    mesh.Send(peer, MemoryOf(operation.inputs[0]));
    mesh.Receive(peer, MemoryOf(PartOf(operation.outputs, peer, roster.size())));
  }
  Copy(operation.inputs[0], PartOf(operation.outputs, roster.rank(), roster.size()));
  return mesh.Flush();
}

}  // namespace stayline::host
