// Reductions of b bytes over n ranks. Elements are always combined in rank order, by one pass over
// all ranks' parts, so a result depends neither on the size, nor on the transport, nor on which of
// the three operations made it.
//
// A small one is done by whoever wants the result: one message delay, (n - 1) b bytes to that rank.
//
// A large one is cut into rounds, and each round into one chunk for each rank, its owner. The owner
// collects its chunk from all, reduces it where it arrived, and sends the result on. That is at
// most 2 (n - 1) b / n bytes a rank, the least possible, and a chunk stays in cache from end to
// end.

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"
#include "device/quantize.h"
#include "device/reduce.h"
#include "group/quantized.h"

namespace stayline::host {
namespace {

bool IsSmall(const Mesh& mesh, const Buffer& input) {
  return input.bytes() * mesh.roster().peers().size() <= mesh.chunk_bytes();
}

// Reduces what Collect has found into `output`, and releases it.
void ReduceParts(Mesh& mesh, const Buffer& output) {
  absl::InlinedVector<Addend, 8> addends;
  for (size_t rank = 0; rank < mesh.parts().size(); ++rank) {
    const Descriptor& theirs = mesh.descriptors()[rank];
    addends.push_back(
        {mesh.parts()[rank], theirs.weight, std::bit_cast<double>(theirs.scale_bits)});
  }
  stayline::Reduce(addends, mesh.descriptors()[0].reduce_op, output);
  mesh.Release();
}

absl::Status CollectAndReduce(Mesh& mesh, const Buffer& own, const Buffer& output) {
  RETURN_IF_ERROR(mesh.Collect(MemoryOf(own)));
  ReduceParts(mesh, output);
  return absl::OkStatus();
}

// For when every peer sends its part for `output` in one piece.
absl::Status ReduceStreams(Mesh& mesh, const Buffer& own, const Buffer& output) {
  const Rounds rounds(own, mesh.chunk_bytes(), 1);
  for (size_t round = 0; round < rounds.size(); ++round) {
    RETURN_IF_ERROR(CollectAndReduce(mesh, rounds.Chunk(own, round), rounds.Chunk(output, round)));
  }
  return mesh.Flush();
}

void SendToOwners(Mesh& mesh, const Rounds& rounds, const Buffer& input, size_t round) {
  for (const Rank peer : mesh.roster().peers()) {
    mesh.Send(peer, MemoryOf(rounds.Chunk(input, round, peer)));
  }
}

void ReceiveFromOwners(Mesh& mesh, const Rounds& rounds, const Buffer& output, size_t round) {
  for (const Rank peer : mesh.roster().peers()) {
    mesh.Receive(peer, MemoryOf(rounds.Chunk(output, round, peer)));
  }
}

class MeshMedium final : public Medium {
 public:
  explicit MeshMedium(Mesh& mesh) : mesh_(mesh) {}

  absl::Status Run(const QuantizeKernel& kernel) override {
    Quantize(kernel);
    return absl::OkStatus();
  }

  absl::Status Swap(std::span<const Exchange> exchanges) override {
    for (const Rank peer : mesh_.roster().peers()) {
      mesh_.Send(peer, exchanges[peer].sent);
      mesh_.Receive(peer, exchanges[peer].received);
    }
    const Exchange& own = exchanges[mesh_.roster().rank()];
    std::ranges::copy(own.sent, own.received.begin());
    return mesh_.Flush();
  }

 private:
  Mesh& mesh_;
};

}  // namespace

absl::Status AllReduce(Mesh& mesh, const Operands& operands) {
  const Roster& roster = mesh.roster();
  const Buffer& input = operands.inputs[0];
  const Buffer& output = operands.outputs[0];
  if (IsSmall(mesh, input)) {
    for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(input));
    RETURN_IF_ERROR(mesh.Collect(MemoryOf(input)));
    RETURN_IF_ERROR(mesh.Flush());  // The output may be the input.
    ReduceParts(mesh, output);
    return absl::OkStatus();
  }

  // Inputs travel one round ahead of results, so that no rank waits out a message delay. On each
  // channel the order is: input 0, input 1, result 0, input 2, result 1, ...
  const Rounds rounds(input, mesh.chunk_bytes(), roster.size());
  SendToOwners(mesh, rounds, input, 0);
  for (size_t round = 0; round < rounds.size(); ++round) {
    if (round + 1 < rounds.size()) SendToOwners(mesh, rounds, input, round + 1);
    const Buffer result = rounds.Chunk(output, round, roster.rank());
    RETURN_IF_ERROR(CollectAndReduce(mesh, rounds.Chunk(input, round, roster.rank()), result));
    for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(result));
    if (round > 0) ReceiveFromOwners(mesh, rounds, output, round - 1);
  }
  ReceiveFromOwners(mesh, rounds, output, rounds.size() - 1);
  return mesh.Flush();
}

absl::Status QuantizedAllReduce(Mesh& mesh, const Operands& operands) {
  // A round waits out two message delays, which on the links that this is for are long.
  constexpr size_t kMostScratch = 8 << 20;
  RETURN_IF_ERROR(mesh.Agree());
  const size_t bytes =
      QuantizedScratchBytes(operands.inputs[0].count, mesh.roster().size(), kMostScratch);
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(bytes);
  MeshMedium medium(mesh);
  RETURN_IF_ERROR(ReduceQuantized(medium, mesh.roster().rank(), mesh.descriptors(), operands,
                                  {scratch.get(), bytes}));
  return mesh.Flush();
}

absl::Status Reduce(Mesh& mesh, const Operands& operands, Rank root) {
  const Roster& roster = mesh.roster();
  const Buffer& input = operands.inputs[0];
  const bool at_root = roster.rank() == root;
  if (IsSmall(mesh, input) || roster.size() == 2) {
    if (at_root) return ReduceStreams(mesh, input, operands.outputs[0]);
    mesh.Send(root, MemoryOf(input));
    return mesh.Flush();
  }

  const Rounds rounds(input, mesh.chunk_bytes(), roster.size());
  std::vector<std::byte> scratch(at_root ? 0 : mesh.chunk_bytes());
  for (size_t round = 0; round < rounds.size(); ++round) {
    SendToOwners(mesh, rounds, input, round);
    const Buffer own = rounds.Chunk(input, round, roster.rank());
    Buffer result = own;
    result.data = at_root ? rounds.Chunk(operands.outputs[0], round, root).data : scratch.data();
    RETURN_IF_ERROR(CollectAndReduce(mesh, own, result));
    if (at_root) {
      ReceiveFromOwners(mesh, rounds, operands.outputs[0], round);
    } else {
      mesh.Send(root, MemoryOf(result));
    }
    RETURN_IF_ERROR(mesh.Flush());
  }
  return absl::OkStatus();
}

absl::Status ReduceScatter(Mesh& mesh, const Operands& operands) {
  for (const Rank peer : mesh.roster().peers()) mesh.Send(peer, MemoryOf(operands.inputs[peer]));
  return ReduceStreams(mesh, operands.inputs[mesh.roster().rank()], operands.outputs[0]);
}

}  // namespace stayline::host
