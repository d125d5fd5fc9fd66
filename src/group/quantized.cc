#include "group/quantized.h"

#include <algorithm>
#include <vector>

#include "base/status.h"
#include "device/quantize.h"

namespace stayline {
namespace {

// The blocks of a round that one rank owns.
struct OwnedRun {
  size_t count;
  MutableBytes packed;
};

OwnedRun RunOf(size_t owner, size_t ranks, size_t count, MutableBytes packed) {
  const size_t begin = QuantizedBlocks(count) * owner / ranks;
  const size_t end = QuantizedBlocks(count) * (owner + 1) / ranks;
  const size_t owned = std::min(end * kQuantizedBlock, count) - (begin * kQuantizedBlock);
  return {owned, packed.subspan(begin * kQuantizedBlockBytes, QuantizedBytes(owned))};
}

absl::Status ReduceRound(Medium& medium, size_t rank, std::span<const Descriptor> descriptors,
                         const Buffer& input, const Buffer& output, MutableBytes scratch) {
  using enum QuantizeKernel::Stage;
  const size_t ranks = descriptors.size();
  const size_t count = input.count;
  const MutableBytes packed = scratch.first(scratch.size() / 2);
  const MutableBytes rooms = scratch.last(scratch.size() / 2);
  const size_t room = rooms.size() / ranks;
  const OwnedRun own = RunOf(rank, ranks, count, packed);
  const bool contributes = descriptors[rank].weight > 0;

  std::vector<Medium::Exchange> inputs(ranks);
  std::vector<Medium::Exchange> results(ranks);
  size_t addends = 0;
  double total_weight = 0;
  for (size_t peer = 0; peer < ranks; ++peer) {
    const MutableBytes theirs = RunOf(peer, ranks, count, packed).packed;
    if (contributes) inputs[peer].sent = theirs;
    if (peer != rank) results[peer] = {own.packed, theirs};
    if (descriptors[peer].weight <= 0) continue;
    inputs[peer].received = rooms.subspan(room * addends++, own.packed.size());
    total_weight += static_cast<double>(descriptors[peer].weight);
  }
  const bool divides = descriptors[rank].reduce_op == ReduceOp::kAvg && addends > 0;

  if (contributes) {
    RETURN_IF_ERROR(medium.Run({kPack, input.dtype, packed.data(), input.data, count}));
  }
  RETURN_IF_ERROR(medium.Swap(inputs));
  RETURN_IF_ERROR(medium.Run({.stage = kMerge,
                              .output = own.packed.data(),
                              .input = rooms.data(),
                              .count = own.count,
                              .addends = addends,
                              .stride = room,
                              .divisor = divides ? static_cast<float>(total_weight) : 1}));
  RETURN_IF_ERROR(medium.Swap(results));
  return medium.Run({kUnpack, output.dtype, output.data, packed.data(), count});
}

// What a round needs if each rank owns one block of it.
size_t ScratchUnit(size_t ranks) { return 2 * ranks * kQuantizedBlockBytes; }

}  // namespace

size_t QuantizedScratchBytes(size_t count, size_t ranks, size_t limit) {
  const size_t units = (QuantizedBlocks(count) + ranks - 1) / ranks;
  return ScratchUnit(ranks) * std::max<size_t>(std::min(units, limit / ScratchUnit(ranks)), 1);
}

absl::Status ReduceQuantized(Medium& medium, Rank rank, std::span<const Descriptor> descriptors,
                             const Operands& operands, MutableBytes scratch) {
  const Buffer& input = operands.inputs[0];
  const size_t ranks = descriptors.size();
  const size_t units = scratch.size() / ScratchUnit(ranks);
  const size_t round = units * ranks * kQuantizedBlock;
  for (size_t first = 0; first < input.count; first += round) {
    const size_t count = std::min(round, input.count - first);
    RETURN_IF_ERROR(ReduceRound(medium, rank.value(), descriptors, input.Slice(first, count),
                                operands.outputs[0].Slice(first, count),
                                scratch.first(units * ScratchUnit(ranks))));
  }
  return absl::OkStatus();
}

}  // namespace stayline
