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

constexpr int64_t kMaxWeight = int64_t{1} << 48;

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
  if (form != Side::kPerRank) return form == Side::kOne ? CheckHostBuffer(one) : absl::OkStatus();
  for (const Buffer& buffer : parts.buffers) RETURN_IF_ERROR(CheckHostBuffer(buffer));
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

absl::Status CheckOperands(const Operation& operation, const Operands& operands, Rank rank) {
  const auto& [inputs, outputs] = operands;
  if (inputs.empty() && outputs.empty()) return absl::OkStatus();
  const Buffer& first = inputs.empty() ? outputs[0] : inputs[0];
  for (const Buffers* buffers : {&inputs, &outputs}) {
    for (const Buffer& buffer : *buffers) {
      if (buffer.dtype != first.dtype || buffer.element_size() != first.element_size()) {
        return Error(kBadArgument, "its buffers mix ", TypeName(first), " and ", TypeName(buffer));
      }
    }
  }
  if (IsReduction(operation.kind)) {
    RETURN_IF_ERROR(CheckReduction(operation.reduce_op, first.dtype, operation.scale));
  }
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

absl::Status Check(const Operation& operation, Rank rank, int size) {
  if (operation.kind > OpKind::kBatch) return Error(kUnsupported, "this build does not have it");
  if (operation.timeout.has_value() && *operation.timeout <= absl::ZeroDuration()) {
    return Error(kBadArgument, "its timeout must be positive");
  }
  if (operation.weight < 0 || operation.weight > kMaxWeight) {
    return Error(kBadArgument, "its weight is ", operation.weight, "; it must be from 0 to 2^48");
  }
  if (HasRoot(operation.kind) && (operation.root < 0 || operation.root >= size)) {
    return Error(kBadArgument, "there is no rank ", operation.root.value(), " in a group of ",
                 size);
  }
  if (IsPointToPoint(operation.kind) && operation.root == rank) {
    return Error(kBadArgument, "rank ", rank.value(), " is this rank itself");
  }
  for (const Operation& member : operation.batch) {
    if (member.kind == OpKind::kBatch) return Error(kBadArgument, "batches do not nest");
    RETURN_IF_ERROR(Validate(member, rank, size));
  }
  const auto [in, out] = SignatureOf(operation.kind);
  RETURN_IF_ERROR(
      CheckSide(in.FormAt(operation, rank), operation.input, operation.inputs, size, "input"));
  RETURN_IF_ERROR(
      CheckSide(out.FormAt(operation, rank), operation.output, operation.outputs, size, "output"));
  return CheckOperands(operation, Operands(operation, rank, size), rank);
}

Buffers Split(const PerRank& parts, int size) {
  if (parts.buffers.size() > 1) return {parts.buffers.begin(), parts.buffers.end()};
  const Buffer& whole = parts.buffers[0];
  Buffers split;
  for (size_t offset = 0; std::ssize(split) < size; offset += split.back().count) {
    split.push_back(whole.Slice(
        offset, parts.counts.empty() ? whole.count / size : parts.counts[split.size()]));
  }
  return split;
}

Buffers BuffersOf(Side::Form form, const Buffer& one, const PerRank& parts, int size) {
  if (form == Side::kPerRank) return Split(parts, size);
  return form == Side::kOne ? Buffers{one} : Buffers();
}

}  // namespace

bool IsReduction(OpKind kind) {
  return kind == OpKind::kAllReduce || kind == OpKind::kReduce || kind == OpKind::kReduceScatter;
}

bool HasRoot(OpKind kind) {
  const Signature signature = SignatureOf(kind);
  return signature.input.root_only || signature.output.root_only || IsPointToPoint(kind);
}

absl::Status Validate(const Operation& operation, Rank rank, int size) {
  return Annotate(Check(operation, rank, size), Name(operation.kind));
}

Operands::Operands(const Operation& operation, Rank rank, int size)
    : inputs(BuffersOf(SignatureOf(operation.kind).input.FormAt(operation, rank), operation.input,
                       operation.inputs, size)),
      outputs(BuffersOf(SignatureOf(operation.kind).output.FormAt(operation, rank),
                        operation.output, operation.outputs, size)) {}

}  // namespace stayline
