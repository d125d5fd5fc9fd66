// Collectives in which each pair of ranks has its own data: all-to-all, and gather and scatter as
// the cases of it where most pairs have none. Every byte goes straight to its place, after one
// round that checks the counts.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/host/algorithms.h"
#include "base/hash.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline::host {
namespace {

using Numbers = absl::InlinedVector<uint64_t, 2 * kFanOut>;

// Every rank's `own`, one after another.
absl::StatusOr<Numbers> ShareNumbers(Context& context, std::span<const uint64_t> own) {
  Numbers all(own.size() * context.roster().size());
  Operands operands = {.inputs = {Buffer::Of(own.data(), own.size())}};
  for (size_t begin = 0; begin < all.size(); begin += own.size()) {
    operands.outputs.push_back(Buffer::Of(&all[begin], own.size()));
  }
  RETURN_IF_ERROR(RunAlgorithm(context, {.kind = OpKind::kAllGather}, operands));
  return all;
}

// Only now that the counts are known to differ do the ranks tell each other all of them.
absl::Status NameMismatch(Context& context, const Operands& plan) {
  const Roster& roster = context.roster();
  const size_t size = roster.size();
  // A rank's row has what it sends to each rank, and then what it expects from each.
  Numbers own;
  plan.ForEach([&own](const Buffer& buffer) { own.push_back(buffer.count); });
  ASSIGN_OR_RETURN(const Numbers all, ShareNumbers(context, own));
  std::vector<const uint64_t*> rows;
  for (size_t rank = 0; rank < size; ++rank) rows.push_back(&all[rank * own.size()]);
  for (int from = 0; from < roster.size(); ++from) {
    for (int to = 0; to < roster.size(); ++to) {
      if (rows[from][to] == rows[to][size + from]) continue;
      return Error(kRanksDisagree, "ranks disagree on the count: ", roster.Describe(Rank(from)),
                   " sends ", rows[from][to], " to ", roster.Describe(Rank(to)), ", which expects ",
                   rows[to][size + from]);
    }
  }
  return Error(kCorrupt, "the ranks' counts match, but their checksums do not");
}

// In place, a chunk is set aside before the peer's may land on it.
absl::Status SwapInRounds(Mesh& mesh, const Operands& plan) {
  const size_t chunk = mesh.roster().size() <= kFanOut ? kChunkBytes : kChunkBytes / 16;
  std::vector<std::vector<std::byte>> aside(mesh.roster().size());
  const auto piece = [=](const Buffer& buffer, size_t offset) {
    const MutableBytes rest = MemoryOf(buffer).subspan(std::min(offset, buffer.bytes()));
    return rest.first(std::min(chunk, rest.size()));
  };
  for (size_t offset = 0, moved = 1; moved > 0; offset += chunk) {
    moved = 0;
    for (const Rank peer : mesh.roster().peers()) {
      const Bytes out = piece(plan.inputs[peer], offset);
      const MutableBytes in = piece(plan.outputs[peer], offset);
      aside[peer].assign(out.begin(), out.end());
      mesh.Send(peer, aside[peer]);
      mesh.Receive(peer, in);
      moved += out.size() + in.size();
    }
    RETURN_IF_ERROR(mesh.Flush());
  }
  return absl::OkStatus();
}

}  // namespace

// No rank knows all counts, yet all must hear of a mismatch. So each adds up a hash of every
// transfer that it makes and takes away one of every transfer that it expects; over all ranks that
// must be 0.
absl::StatusOr<uint64_t> CheckCounts(Context& context, const Operation& exchange,
                                     const Operands& operands) {
  const Operands plan = ForEveryPair(operands, exchange, context.roster().size());
  const Rank self = context.roster().rank();
  const auto hash = [](uint64_t from, uint64_t to, uint64_t count) {
    return Hash(BytesOf(std::array{from, to, count}));
  };
  uint64_t balance = 0;
  for (const Rank peer : context.roster().peers()) {
    balance +=
        hash(self, peer, plan.inputs[peer].count) - hash(peer, self, plan.outputs[peer].count);
  }
  ASSIGN_OR_RETURN(const Numbers all,
                   ShareNumbers(context, std::array{balance, TotalBytes(plan.inputs)}));
  std::array<uint64_t, 2> totals = {};
  for (size_t i = 0; i < all.size(); ++i) totals[i % 2] += all[i];
  if (totals[0] != 0) return NameMismatch(context, plan);
  return totals[1];
}

absl::Status Exchange(Context& context, const Operation& exchange, const Operands& operands) {
  Mesh& mesh = context.mesh();
  const Roster& roster = mesh.roster();
  const Operands plan = ForEveryPair(operands, exchange, roster.size());
  Copy(plan.inputs[roster.rank()], plan.outputs[roster.rank()]);
  const bool in_place = std::ranges::any_of(roster.peers(), [&](Rank peer) {
    return plan.inputs[peer].count > 0 && plan.inputs[peer].data == plan.outputs[peer].data;
  });
  if (in_place) return SwapInRounds(mesh, plan);
  for (const Rank peer : roster.peers()) {
    mesh.Send(peer, MemoryOf(plan.inputs[peer]));
    mesh.Receive(peer, MemoryOf(plan.outputs[peer]));
  }
  return mesh.Flush();
}

}  // namespace stayline::host
