// Collectives with b bytes among many ranks, or among hosts that have several, by the stages of a
// ButterflyPlan. On the way in, each stage reduces the units at their new owners, which is a
// reduce-scatter. On the way out the stages run backwards and copy, which is an all-gather.
//
// Each way takes a logarithmic number of message delays. A rank sends (n - 1) b / n bytes, and one
// of h equal hosts sends (h - 1) b / h to the others; both are the least possible. An element is
// reduced by one rank and copied from there, so all ranks get the same bits.
//
// The data goes in rounds, and each stage works on the round that the one before it has just
// finished. So the network is busy while the ranks of a host reduce.

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline::host {
namespace {

using Stage = ButterflyPlan::Stage;
using Segment = ButterflyPlan::Segment;

// A round has this much for each rank, within limits.
constexpr size_t kUnitBytes = 128 << 10;
constexpr size_t kMostRoundBytes = 4 << 20;

// Uninitialised memory that is used again for later rounds.
class Scratch {
 public:
  Buffer For(size_t count, DType dtype) {
    Buffer buffer = {.count = count, .dtype = dtype};
    if (buffer.bytes() > size_) {
      size_ = buffer.bytes();
      bytes_ = std::make_unique_for_overwrite<std::byte[]>(size_);
    }
    buffer.data = bytes_.get();
    return buffer;
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  size_t size_ = 0;
};

// A run of units in memory.
struct Holding {
  Buffer elements;
  int first_unit = 0;
};

struct Round {
  Buffer Units(const Holding& holding, int begin, int end) const {
    return holding.elements.Slice(offsets[begin] - offsets[holding.first_unit],
                                  offsets[end] - offsets[begin]);
  }
  Buffer Units(const Holding& holding, const Segment& segment) const {
    return Units(holding, segment.begin, segment.end);
  }

  std::vector<size_t> offsets;  // Of each unit's first element, and of the end.
  // What this rank has before each of its stages, and after the last: the input, partial results,
  // and the output. The first and the last have room for all units.
  std::vector<Holding> holdings;
  std::vector<Scratch> scratch;  // For any of those.
};

class Butterfly {
 public:
  Butterfly(Context& context, const Operation& operation, Operands operands)
      : context_(context),
        mesh_(context.mesh()),
        plan_(context.butterfly()),
        self_(context.roster().rank()),
        operation_(operation),
        reduces_(IsReduction(operation.kind)),
        operands_(std::move(operands)) {
    for (Buffers* side : {&operands_.inputs, &operands_.outputs}) {
      for (Buffer& buffer : *side) buffer = reduces_ ? buffer : AsBytes(buffer);
    }
    const size_t bytes = std::max(TotalBytes(operands_.inputs), TotalBytes(operands_.outputs));
    const size_t in_a_round = std::min(kUnitBytes * plan_.owners.size(), kMostRoundBytes);
    round_count_ = static_cast<int64_t>((bytes + in_a_round - 1) / in_a_round);
    first_phase_ = operation.kind == OpKind::kAllGather ? plan_.levels() : 0;
    phases_ = (operation.kind == OpKind::kReduceScatter ? 1 : 2) * plan_.levels() - first_phase_;
    rounds_.resize(phases_);
    for (const Stage& stage : plan_.stages) weights_.push_back(WeightsOfTeams(stage));
  }

  // Both ends of a channel go through the phases and the segments in one order.
  absl::Status Run() {
    for (step_ = 0; step_ < round_count_ + phases_ - 1; ++step_) {
      if (step_ < round_count_) Load(step_);
      for (size_t stage = 0; stage < plan_.stages.size(); ++stage) SendIn(stage);
      for (size_t stage = 0; stage < plan_.stages.size(); ++stage) SendOut(stage);
      for (size_t stage = 0; stage < plan_.stages.size(); ++stage) RETURN_IF_ERROR(TakeIn(stage));
      for (size_t stage = 0; stage < plan_.stages.size(); ++stage) TakeOut(stage);
      RETURN_IF_ERROR(mesh_.Flush());
      if (step_ >= phases_ - 1) Store(step_ - (phases_ - 1));
    }
    return absl::OkStatus();
  }

 private:
  using TeamWeights = absl::InlinedVector<int64_t, kFanOut>;

  // A team with none has nothing to send on the way in. In a broadcast only the root has any.
  TeamWeights WeightsOfTeams(const Stage& stage) const {
    TeamWeights weights;
    for (const std::vector<Rank>& team : stage.teams) {
      int64_t& weight = weights.emplace_back(0);
      for (const Rank rank : team) {
        weight +=
            reduces_ ? context_.descriptors()[rank].weight : (rank == operation_.root ? 1 : 0);
      }
    }
    return weights;
  }

  // Whether a team is sent the result on the way out.
  bool Wants(size_t stage, size_t team) const {
    if (operation_.kind == OpKind::kBroadcast) return weights_[stage][team] == 0;
    return operation_.kind != OpKind::kReduce ||
           std::ranges::count(plan_.stages[stage].teams[team], operation_.root) > 0;
  }

  // The round that a stage works on in this step, on the way in and on the way out. Null if none.
  Round* Inbound(size_t stage) { return InPhase(plan_.stages[stage].level - 1); }
  Round* Outbound(size_t stage) {
    return InPhase((2 * plan_.levels()) - plan_.stages[stage].level);
  }
  Round* InPhase(int phase) {
    phase -= first_phase_;
    const int64_t number = step_ - phase;
    const bool active = phase >= 0 && phase < phases_ && number >= 0 && number < round_count_;
    return active ? &rounds_[number % phases_] : nullptr;
  }

  // What a buffer has for round `number`.
  Buffer SliceOf(const Buffer& buffer, int64_t number) const {
    const size_t begin = buffer.count * number / round_count_;
    return buffer.Slice(begin, (buffer.count * (number + 1) / round_count_) - begin);
  }

  void Load(int64_t number) {
    Round& round = rounds_[number % phases_];
    round.holdings.resize(plan_.stages.size() + 1);
    round.scratch.resize(plan_.stages.size() + 1);
    round.offsets.assign(1, 0);
    const bool per_rank =
        operation_.kind == OpKind::kAllGather || operation_.kind == OpKind::kReduceScatter;
    per_rank ? LoadParts(round, number) : LoadWhole(round, number);
    for (size_t stage = 1; stage < plan_.stages.size(); ++stage) {
      round.holdings[stage] = round.holdings.back();
      if (!reduces_) continue;
      const std::vector<Segment>& owned = plan_.stages[stage].before;
      const size_t count = round.offsets[owned.back().end] - round.offsets[owned[0].begin];
      round.holdings[stage] = {round.scratch[stage].For(count, PartialType(operands_.any().dtype)),
                               owned[0].begin};
    }
  }

  void LoadWhole(Round& round, int64_t number) const {
    const Buffer any = SliceOf(operands_.any(), number);
    for (size_t unit = 1; unit <= plan_.owners.size(); ++unit) {
      round.offsets.push_back(any.count * unit / plan_.owners.size());
    }
    const Buffer output = operands_.outputs.empty() ? round.scratch.back().For(any.count, any.dtype)
                                                    : SliceOf(operands_.outputs[0], number);
    if (!reduces_ && self_ == operation_.root) Copy(any, output);
    round.holdings.front() = {reduces_ ? any : output};
    round.holdings.back() = {output};
  }

  // Each rank's part is the unit that it owns in the end, so the parts are copied into that order.
  void LoadParts(Round& round, int64_t number) const {
    const Buffers& parts = reduces_ ? operands_.inputs : operands_.outputs;
    for (const Rank owner : plan_.owners) {
      round.offsets.push_back(round.offsets.back() + SliceOf(parts[owner], number).count);
    }
    const Holding all = {round.scratch.back().For(round.offsets.back(), parts[0].dtype)};
    round.holdings.front() = round.holdings.back() = all;
    for (int unit = 0; const Rank owner : plan_.owners) {
      if (reduces_ || owner == self_) {
        Copy(SliceOf(operands_.inputs[reduces_ ? owner.value() : 0], number),
             round.Units(all, unit, unit + 1));
      }
      ++unit;
    }
  }

  void Store(int64_t number) const {
    const Round& round = rounds_[number % phases_];
    const bool gathers = operation_.kind == OpKind::kAllGather;
    if (!gathers && operation_.kind != OpKind::kReduceScatter) return;
    for (int unit = 0; const Rank owner : plan_.owners) {
      if (gathers || owner == self_) {
        Copy(round.Units(round.holdings.back(), unit, unit + 1),
             SliceOf(operands_.outputs[gathers ? owner.value() : 0], number));
      }
      ++unit;
    }
  }

  void SendIn(size_t stage) {
    const Round* round = Inbound(stage);
    if (round == nullptr || weights_[stage][plan_.stages[stage].own_team] == 0) return;
    for (const Segment& segment : plan_.stages[stage].before) {
      if (segment.new_owner == self_) continue;
      mesh_.Send(segment.new_owner, MemoryOf(round->Units(round->holdings[stage], segment)));
    }
  }

  absl::Status TakeIn(size_t stage) {
    const Round* round = Inbound(stage);
    if (round == nullptr) return absl::OkStatus();
    for (const Segment& segment : plan_.stages[stage].after) {
      absl::InlinedVector<Rank, kFanOut> senders;
      for (size_t team = 0; const Rank owner : segment.old_owners) {
        if (weights_[stage][team++] > 0 && owner != self_) senders.push_back(owner);
      }
      if (reduces_) {
        RETURN_IF_ERROR(ReduceSegment(*round, stage, segment, senders));
      } else if (!senders.empty()) {
        mesh_.Receive(senders[0], MemoryOf(round->Units(round->holdings.back(), segment)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReduceSegment(const Round& round, size_t stage, const Segment& segment,
                             std::span<const Rank> senders) {
    const Holding& own = round.holdings[stage];
    const Buffer result = round.Units(round.holdings[stage + 1], segment);
    const size_t element_size = own.elements.element_size();
    for (size_t begin = 0, count = 0; begin < result.count; begin += count) {
      count = std::min(result.count - begin, kChunkBytes / element_size);
      RETURN_IF_ERROR(mesh_.Collect(senders, count * element_size));
      absl::InlinedVector<Addend, kFanOut> addends;
      for (size_t team = 0; const Rank owner : segment.old_owners) {
        const int64_t weight = weights_[stage][team++];
        if (weight == 0) continue;
        const std::byte* data = owner == self_
                                    ? MemoryOf(round.Units(own, segment).Slice(begin, count)).data()
                                    : mesh_.part(owner);
        // Only a rank's own input has yet to be scaled.
        addends.push_back(stage == 0 ? AddendOf(context_.descriptors()[owner], data)
                                     : Addend{data, weight});
      }
      stayline::Reduce(addends, own.elements.dtype, OperatorOf(stage), result.Slice(begin, count));
      mesh_.Release();
    }
    return absl::OkStatus();
  }

  ReduceOp OperatorOf(size_t stage) const {
    const ReduceOp op = operation_.reduce_op;
    const bool plain_sum = (op == ReduceOp::kAvg && stage + 1 < plan_.stages.size()) ||
                           (op == ReduceOp::kPremulSum && stage > 0);
    return plain_sum ? ReduceOp::kSum : op;
  }

  void SendOut(size_t stage) {
    const Round* round = Outbound(stage);
    if (round == nullptr) return;
    for (size_t team = 0; team < plan_.stages[stage].teams.size(); ++team) {
      if (!Wants(stage, team)) continue;
      for (const Segment& segment : plan_.stages[stage].after) {
        if (segment.old_owners[team] == self_) continue;
        mesh_.Send(segment.old_owners[team],
                   MemoryOf(round->Units(round->holdings.back(), segment)));
      }
    }
  }

  void TakeOut(size_t stage) {
    const Round* round = Outbound(stage);
    if (round == nullptr || !Wants(stage, plan_.stages[stage].own_team)) return;
    for (const Segment& segment : plan_.stages[stage].before) {
      if (segment.new_owner == self_) continue;
      mesh_.Receive(segment.new_owner, MemoryOf(round->Units(round->holdings.back(), segment)));
    }
  }

  Context& context_;
  Mesh& mesh_;
  const ButterflyPlan& plan_;
  const Rank self_;
  const Operation& operation_;
  const bool reduces_;
  Operands operands_;                 // As bytes, unless they are reduced.
  std::vector<TeamWeights> weights_;  // By stage.

  // The way in has the phases up to plan_.levels(), and the way out as many again.
  int first_phase_ = 0;
  int phases_ = 0;
  int64_t round_count_ = 0;
  int64_t step_ = 0;
  std::vector<Round> rounds_;  // Those under way.
};

}  // namespace

absl::Status RunButterfly(Context& context, const Operation& operation, const Operands& operands) {
  RETURN_IF_ERROR(context.Agree());
  return Butterfly(context, operation, operands).Run();
}

}  // namespace stayline::host
