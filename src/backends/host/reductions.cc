// Reductions of b bytes between all pairs of n ranks. Elements are always combined in rank order,
// by one pass over all ranks' parts, so a result depends neither on the size, nor on the transport,
// nor on which of the three operations made it.
//
// A small one is done by whoever wants the result: one message delay, (n - 1) b bytes to that rank.
//
// A large one is cut into rounds, and each round into one chunk for each rank, its owner. The owner
// collects its chunk from all, reduces it where it arrived, and sends the result on. That is at
// most 2 (n - 1) b / n bytes a rank, the least possible, and a chunk stays in cache from end to
// end.

#include <algorithm>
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

bool IsSmall(const Roster& roster, const Buffer& input) {
  return input.bytes() * roster.peers().size() <= kChunkBytes;
}

// A round is to stay in cache. Between hosts a chunk and its headers fill one of the segments that
// the kernel hands to a network card, and a few bytes more would cost a second.
size_t ChunkBytesOf(const Topology& topology) {
  if (topology.host_count > 1) return 63 << 10;
  return topology.hosts.size() <= 6 ? kChunkBytes : kChunkBytes / 2;
}

// Enough to keep a link of 25 Gbit/s busy for the longest round trip, up to TCP's usual window. Any
// more would only push the data out of the cache.
size_t RoundsAhead(const Context& context, size_t chunk_bytes) {
  constexpr size_t kBytesInAMicrosecond = 3125;
  constexpr size_t kMostBytesToAPeer = 8 << 20;
  const size_t round_trip =
      std::ranges::max(context.descriptors(), {}, &Descriptor::round_trip_us).round_trip_us;
  const size_t to_a_peer = round_trip * kBytesInAMicrosecond / context.roster().peers().size();
  return 1 + (std::min(to_a_peer, kMostBytesToAPeer) / chunk_bytes);
}

// Waits for as many bytes from every peer as `own` has.
absl::Status CollectParts(Context& context, const Buffer& own) {
  RETURN_IF_ERROR(context.Agree());
  return context.mesh().Collect(context.roster().peers(), own.bytes());
}

// Reduces `own` and what CollectParts has found into `output`, and releases that.
void ReduceParts(Context& context, const Buffer& own, const Buffer& output) {
  absl::InlinedVector<Addend, kFanOut> addends;
  for (const Descriptor& theirs : context.descriptors()) {
    const Rank rank(static_cast<int>(addends.size()));
    const bool is_own = rank == context.roster().rank();
    addends.push_back(AddendOf(theirs, is_own ? MemoryOf(own).data() : context.mesh().part(rank)));
  }
  stayline::Reduce(addends, context.descriptors()[0].reduce_op, output);
  context.mesh().Release();
}

absl::Status CollectAndReduce(Context& context, const Buffer& own, const Buffer& output) {
  RETURN_IF_ERROR(CollectParts(context, own));
  ReduceParts(context, own, output);
  return absl::OkStatus();
}

// For when every peer sends its part for `output` in one piece.
absl::Status ReduceStreams(Context& context, const Buffer& own, const Buffer& output) {
  RETURN_IF_ERROR(context.Agree());
  const Rounds rounds(own, kChunkBytes, 1);
  for (size_t round = 0; round < rounds.size(); ++round) {
    RETURN_IF_ERROR(
        CollectAndReduce(context, rounds.Chunk(own, round), rounds.Chunk(output, round)));
  }
  return context.mesh().Flush();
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

absl::Status AllReduce(Context& context, const Operands& operands) {
  Mesh& mesh = context.mesh();
  const Roster& roster = mesh.roster();
  const Buffer& input = operands.inputs[0];
  const Buffer& output = operands.outputs[0];
  if (IsSmall(roster, input)) {
    for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(input));
    RETURN_IF_ERROR(CollectParts(context, input));
    RETURN_IF_ERROR(mesh.Flush());  // The output may be the input.
    ReduceParts(context, input, output);
    return absl::OkStatus();
  }

  // Inputs travel some rounds ahead of results, so that no rank waits out a message delay. With
  // one, the order on each channel is: input 0, input 1, result 0, input 2, result 1, ...
  const size_t chunk_bytes = ChunkBytesOf(context.topology());
  const Rounds rounds(input, chunk_bytes, roster.size());
  SendToOwners(mesh, rounds, input, 0);
  RETURN_IF_ERROR(context.Agree());
  const size_t ahead = std::min(RoundsAhead(context, chunk_bytes), rounds.size());
  for (size_t round = 1; round < ahead; ++round) SendToOwners(mesh, rounds, input, round);
  for (size_t round = 0; round < rounds.size() + ahead; ++round) {
    if (round + ahead < rounds.size()) SendToOwners(mesh, rounds, input, round + ahead);
    if (round < rounds.size()) {
      const Buffer result = rounds.Chunk(output, round, roster.rank());
      RETURN_IF_ERROR(CollectAndReduce(context, rounds.Chunk(input, round, roster.rank()), result));
      for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(result));
    }
    if (round >= ahead) ReceiveFromOwners(mesh, rounds, output, round - ahead);
  }
  return mesh.Flush();
}

absl::Status QuantizedAllReduce(Context& context, const Operands& operands) {
  Mesh& mesh = context.mesh();
  // A round waits out two message delays, which on the links that this is for are long.
  constexpr size_t kMostScratch = 8 << 20;
  RETURN_IF_ERROR(context.Agree());
  const size_t bytes =
      QuantizedScratchBytes(operands.inputs[0].count, mesh.roster().size(), kMostScratch);
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(bytes);
  MeshMedium medium(mesh);
  RETURN_IF_ERROR(ReduceQuantized(medium, mesh.roster().rank(), context.descriptors(), operands,
                                  {scratch.get(), bytes}));
  return mesh.Flush();
}

absl::Status Reduce(Context& context, const Operands& operands, Rank root) {
  Mesh& mesh = context.mesh();
  const Roster& roster = mesh.roster();
  const Buffer& input = operands.inputs[0];
  const bool at_root = roster.rank() == root;
  if (IsSmall(roster, input) || roster.size() == 2) {
    if (at_root) return ReduceStreams(context, input, operands.outputs[0]);
    mesh.Send(root, MemoryOf(input));
    RETURN_IF_ERROR(context.Agree());
    return mesh.Flush();
  }

  const Rounds rounds(input, ChunkBytesOf(context.topology()), roster.size());
  std::vector<std::byte> scratch(at_root ? 0 : kChunkBytes);
  for (size_t round = 0; round < rounds.size(); ++round) {
    SendToOwners(mesh, rounds, input, round);
    const Buffer own = rounds.Chunk(input, round, roster.rank());
    Buffer result = own;
    result.data = at_root ? rounds.Chunk(operands.outputs[0], round, root).data : scratch.data();
    RETURN_IF_ERROR(CollectAndReduce(context, own, result));
    if (at_root) {
      ReceiveFromOwners(mesh, rounds, operands.outputs[0], round);
    } else {
      mesh.Send(root, MemoryOf(result));
    }
    RETURN_IF_ERROR(mesh.Flush());
  }
  return absl::OkStatus();
}

absl::Status ReduceScatter(Context& context, const Operands& operands) {
  Mesh& mesh = context.mesh();
  for (const Rank peer : mesh.roster().peers()) mesh.Send(peer, MemoryOf(operands.inputs[peer]));
  return ReduceStreams(context, operands.inputs[mesh.roster().rank()], operands.outputs[0]);
}

}  // namespace stayline::host
