#include "group/shape.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "base/status.h"
#include "device/memory.h"
#include "device/reduce.h"

namespace stayline {
namespace {

// What an operation takes on one side, input or output.
struct Side {
  enum Form : uint8_t { kNothing, kOne, kPerRank };

  Form form = kNothing;
  bool root_only = false;

  Form FormAt(const Operation& operation, Rank rank) const {
    return root_only && rank != operation.root ? kNothing : form;
  }
};

struct Signature {
  Side input;
  Side output;
};

Signature SignatureOf(OpKind kind) {
  constexpr Side kOne = {Side::kOne};
  constexpr Side kOneAtRoot = {Side::kOne, true};
  constexpr Side kPerRank = {Side::kPerRank};
  constexpr Side kPerRankAtRoot = {Side::kPerRank, true};
  switch (kind) {
    case OpKind::kAllReduce:
      return {kOne, kOne};
    case OpKind::kReduce:
      return {kOne, kOneAtRoot};
    case OpKind::kReduceScatter:
      return {kPerRank, kOne};
    case OpKind::kBroadcast:
      return {kOneAtRoot, kOne};
    case OpKind::kAllGather:
      return {kOne, kPerRank};
    case OpKind::kGather:
      return {kOne, kPerRankAtRoot};
    case OpKind::kScatter:
      return {kPerRankAtRoot, kOne};
    case OpKind::kAllToAll:
      return {kPerRank, kPerRank};
    case OpKind::kSend:
      return {.input = kOne};
    case OpKind::kRecv:
      return {.output = kOne};
    case OpKind::kBarrier:
    case OpKind::kBatch:
      break;
  }
  return {};
}

absl::Status CheckSide(Side::Form form, const Buffer& one, const PerRank& parts, int size,
                       const char* what) {
  if (form != Side::kPerRank) return form == Side::kOne ? CheckBuffer(one) : absl::OkStatus();
  for (const Buffer& buffer : parts.buffers) RETURN_IF_ERROR(CheckBuffer(buffer));
  if (parts.counts.empty() && std::ssize(parts.buffers) == size) return absl::OkStatus();
  if (parts.buffers.size() != 1) {
    return Error(kBadArgument, "there are ", parts.buffers.size(), " ", what, "s for ", size,
                 " ranks");
  }
  size_t left = parts.buffers[0].count;
  if (parts.counts.empty()) {
    if (left % size == 0) return absl::OkStatus();
    return Error(kBadArgument, "the ", what, "'s ", left, " elements do not divide among ", size,
                 " ranks");
  }
  const bool fit = std::ranges::all_of(
      parts.counts, [&left](size_t count) { return count <= std::exchange(left, left - count); });
  if (std::ssize(parts.counts) == size && fit && left == 0) return absl::OkStatus();
  return Error(kBadArgument, "the ", what, " needs ", size, " counts that add up to its ",
               parts.buffers[0].count, " elements");
}

// The position in `buffers` that belongs to `rank`.
size_t SlotOf(const Buffers& buffers, Rank rank) { return buffers.size() > 1 ? rank.value() : 0; }

// No output may overlap another buffer, unless that is the input which it replaces.
absl::Status CheckOverlap(const Operands& operands, Rank rank) {
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    bool written;
  };
  absl::InlinedVector<Extent, 16> extents;
  const auto add = [&extents](const Buffer& buffer, bool written) {
    const auto begin = reinterpret_cast<uintptr_t>(buffer.data);
    if (buffer.count > 0) extents.push_back({begin, begin + buffer.bytes(), written});
  };
  const auto& [inputs, outputs] = operands;
  for (const Buffer& output : outputs) add(output, true);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool pairs = inputs.size() == outputs.size();
    const Buffer* twin = nullptr;
    if (!outputs.empty() && (pairs || i == SlotOf(inputs, rank))) {
      twin = &outputs[pairs ? i : SlotOf(outputs, rank)];
    }
    if (twin == nullptr || twin->data != inputs[i].data || twin->count != inputs[i].count) {
      add(inputs[i], false);
    }
  }

  std::ranges::sort(extents, {}, &Extent::begin);
  std::array<uintptr_t, 2> reach = {};  // Of the inputs and of the outputs so far.
  for (const Extent& extent : extents) {
    if (extent.begin < reach[1] || (extent.written && extent.begin < reach[0])) {
      return Error(kBadArgument, "an output overlaps another buffer, other than by being in place");
    }
    uintptr_t& own = reach[extent.written ? 1 : 0];
    own = std::max(own, extent.end);
  }
  return absl::OkStatus();
}

absl::Status CheckQuantized(const Operation& operation, DType dtype) {
  if (operation.kind != OpKind::kAllReduce) {
    return Error(kUnsupported, "only an all-reduce can be quantised");
  }
  const ReduceOp op = operation.reduce_op;
  if (IsFloat(dtype) && (op == ReduceOp::kSum || op == ReduceOp::kAvg)) return absl::OkStatus();
  return Error(kUnsupported, "only a SUM or an AVG of floats can be quantised, and this is a ",
               Name(op), " of ", Name(dtype));
}

absl::Status CheckOperands(const Operation& operation, const Operands& operands, Rank rank) {
  const auto& [inputs, outputs] = operands;
  const Buffer first = operands.any();
  for (const Buffers* buffers : {&inputs, &outputs}) {
    for (const Buffer& buffer : *buffers) {
      if (buffer.dtype != first.dtype || buffer.element_size() != first.element_size()) {
        return Error(kBadArgument, "its buffers mix ", TypeName(first), " and ", TypeName(buffer));
      }
      if ((OnGpu(buffer) || OnGpu(first)) && buffer.device != first.device) {
        return Error(kBadArgument, "its buffers are on ", PlaceOf(first.device), " and on ",
                     PlaceOf(buffer.device));
      }
    }
  }
  if (IsReduction(operation.kind)) {
    RETURN_IF_ERROR(CheckReduction(operation.reduce_op, first.dtype, operation.scale));
  }
  if (operation.quantized) RETURN_IF_ERROR(CheckQuantized(operation, first.dtype));
  if (!inputs.empty() && !outputs.empty()) {
    const size_t given = inputs[SlotOf(inputs, rank)].count;
    const size_t taken = outputs[SlotOf(outputs, rank)].count;
    if (given != taken) {
      return Error(kBadArgument, "this rank's own input has ", given,
                   " elements, and its own output ", taken);
    }
  }
  return CheckOverlap(operands, rank);
}

void ListSide(Side::Form form, const Buffer& one, const PerRank& parts, int size, Buffers& list) {
  if (form == Side::kOne) list.push_back(one);
  if (form != Side::kPerRank) return;
  if (parts.buffers.size() > 1) list.assign(parts.buffers.begin(), parts.buffers.end());
  const Buffer& whole = parts.buffers[0];
  for (size_t offset = 0; std::ssize(list) < size; offset += list.back().count) {
    list.push_back(
        whole.Slice(offset, parts.counts.empty() ? whole.count / size : parts.counts[list.size()]));
  }
}

}  // namespace

bool IsReduction(OpKind kind) {
  return kind == OpKind::kAllReduce || kind == OpKind::kReduce || kind == OpKind::kReduceScatter;
}

bool HasRoot(OpKind kind) {
  const Signature signature = SignatureOf(kind);
  return signature.input.root_only || signature.output.root_only || IsPointToPoint(kind);
}

absl::Status Validate(const Operation& operation, Rank rank, int size, Operands& operands) {
  if (operation.kind > OpKind::kBatch) return Error(kUnsupported, "this build does not have it");
  if (operation.timeout.has_value() && *operation.timeout <= absl::ZeroDuration()) {
    return Error(kBadArgument, "its timeout must be positive");
  }
  if (operation.weight < 0 || operation.weight > kMaxWeight) {
    return Error(kBadArgument, "its weight is ", operation.weight, "; it must be from 0 to 2^48");
  }
  if (operation.kind == OpKind::kRecv && operation.sender != nullptr) {
    if (size == 1) return Error(kBadArgument, "there is no other rank to receive from");
    if (OnGpu(operation.output)) return Error(kUnsupported, "on a GPU it has to name the sender");
  } else if (HasRoot(operation.kind) && (operation.root < 0 || operation.root >= size)) {
    return Error(kBadArgument, "there is no rank ", operation.root.value(), " in a group of ",
                 size);
  }
  if (IsPointToPoint(operation.kind) && operation.root == rank) {
    return Error(kBadArgument, "rank ", rank.value(), " is this rank itself");
  }
  const Signature signature = SignatureOf(operation.kind);
  const Side::Form in = signature.input.FormAt(operation, rank);
  const Side::Form out = signature.output.FormAt(operation, rank);
  RETURN_IF_ERROR(CheckSide(in, operation.input, operation.inputs, size, "input"));
  RETURN_IF_ERROR(CheckSide(out, operation.output, operation.outputs, size, "output"));
  ListSide(in, operation.input, operation.inputs, size, operands.inputs);
  ListSide(out, operation.output, operation.outputs, size, operands.outputs);
  return CheckOperands(operation, operands, rank);
}

bool IsOneRun(const Buffers& parts) {
  for (size_t i = 1; i < parts.size(); ++i) {
    const Buffer next = parts[0].Slice(i * parts[0].count, 0);
    if (parts[i].count != parts[0].count || parts[i].data != next.data) return false;
  }
  return true;
}

bool SwapsInPlace(const Operands& operands) {
  const auto& [inputs, outputs] = operands;
  for (size_t i = 0; inputs.size() > 1 && outputs.size() > 1 && i < inputs.size(); ++i) {
    if (inputs[i].count > 0 && inputs[i].data == outputs[i].data) return true;
  }
  return false;
}

Operands ForEveryPair(const Operands& operands, const Operation& exchange, int size) {
  const auto widen = [&](const Buffers& side, bool for_root) {
    if (!for_root && !side.empty()) return side;
    Buffers all(size);
    if (for_root) all[exchange.root] = side[0];
    return all;
  };
  return {widen(operands.inputs, exchange.kind == OpKind::kGather),
          widen(operands.outputs, exchange.kind == OpKind::kScatter)};
}

}  // namespace stayline
