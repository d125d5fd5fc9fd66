// Collectives that give every rank the same b bytes.
//
// In an all-gather each rank sends its part to all: one message delay, and no byte more than
// needed. A small broadcast goes straight from the root too. A large one would load the root's link
// n - 1 times, so the root deals it out in chunks which the others pass on: b bytes from each rank.

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline::host {
namespace {

absl::Status BroadcastDirectly(Mesh& mesh, const Buffer& buffer, Rank root) {
  if (mesh.roster().rank() == root) {
    for (const Rank peer : mesh.roster().peers()) mesh.Send(peer, MemoryOf(buffer));
  } else {
    mesh.Receive(root, MemoryOf(buffer));
  }
  return mesh.Flush();
}

absl::Status BroadcastByRelay(Mesh& mesh, const Buffer& buffer, Rank root) {
  const Roster& roster = mesh.roster();
  const Rounds rounds(buffer, mesh.chunk_bytes(), roster.size() - 1);
  for (size_t round = 0; round < rounds.size(); ++round) {
    const auto chunk_of = [&](Rank relay) {
      return MemoryOf(rounds.Chunk(buffer, round, relay < root ? relay.value() : relay - 1));
    };
    if (roster.rank() == root) {
      for (const Rank peer : roster.peers()) mesh.Send(peer, chunk_of(peer));
      RETURN_IF_ERROR(mesh.Flush());
      continue;
    }
    mesh.Receive(root, chunk_of(roster.rank()));
    RETURN_IF_ERROR(mesh.Flush());
    for (const Rank peer : roster.peers()) {
      if (peer == root) continue;
      mesh.Send(peer, chunk_of(roster.rank()));
      mesh.Receive(peer, chunk_of(peer));
    }
  }
  return mesh.Flush();
}

}  // namespace

absl::Status Broadcast(Mesh& mesh, const Operands& operands, Rank root) {
  const Buffer& output = operands.outputs[0];
  if (mesh.roster().rank() == root) Copy(operands.inputs[0], output);
  const bool direct = output.bytes() <= mesh.chunk_bytes() || mesh.roster().size() == 2;
  return direct ? BroadcastDirectly(mesh, output, root) : BroadcastByRelay(mesh, output, root);
}

absl::Status AllGather(Mesh& mesh, const Operands& operands) {
  const Buffer& input = operands.inputs[0];
  for (const Rank peer : mesh.roster().peers()) {
    mesh.Send(peer, MemoryOf(input));
    mesh.Receive(peer, MemoryOf(operands.outputs[peer]));
  }
  RETURN_IF_ERROR(mesh.Flush());
  Copy(input, operands.outputs[mesh.roster().rank()]);
  return absl::OkStatus();
}

}  // namespace stayline::host
