// Collectives that give every rank the same b bytes, between all pairs.
//
// In an all-gather each rank sends its part to all: one message delay, and no byte more than
// needed. A small broadcast goes straight from the root too. A large one would load the root's link
// n - 1 times, so the root deals it out in chunks which the others pass on: b bytes from each rank.

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline::host {
namespace {

absl::Status BroadcastDirectly(Context& context, const Buffer& buffer, Rank root) {
  Mesh& mesh = context.mesh();
  const bool at_root = mesh.roster().rank() == root;
  if (at_root) {
    for (const Rank peer : mesh.roster().peers()) mesh.Send(peer, MemoryOf(buffer));
  }
  RETURN_IF_ERROR(context.Agree());
  if (!at_root) mesh.Receive(root, MemoryOf(buffer));
  return mesh.Flush();
}

absl::Status BroadcastByRelay(Context& context, const Buffer& buffer, Rank root) {
  RETURN_IF_ERROR(context.Agree());
  Mesh& mesh = context.mesh();
  const Roster& roster = mesh.roster();
  const Rounds rounds(buffer, kChunkBytes, roster.size() - 1);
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

absl::Status Broadcast(Context& context, const Operands& operands, Rank root) {
  const Buffer& output = operands.outputs[0];
  if (context.roster().rank() == root) Copy(operands.inputs[0], output);
  const bool direct = output.bytes() <= kChunkBytes || context.roster().size() == 2;
  return direct ? BroadcastDirectly(context, output, root)
                : BroadcastByRelay(context, output, root);
}

absl::Status AllGather(Context& context, const Operands& operands) {
  Mesh& mesh = context.mesh();
  const Buffer& input = operands.inputs[0];
  for (const Rank peer : mesh.roster().peers()) mesh.Send(peer, MemoryOf(input));
  RETURN_IF_ERROR(context.Agree());
  for (const Rank peer : mesh.roster().peers())
    mesh.Receive(peer, MemoryOf(operands.outputs[peer]));
  RETURN_IF_ERROR(mesh.Flush());
  Copy(input, operands.outputs[mesh.roster().rank()]);
  return absl::OkStatus();
}

}  // namespace stayline::host
