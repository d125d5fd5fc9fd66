// Collectives with little data in a large group. They ride on the round in which the ranks compare
// descriptors: all inputs go up the tree, and all outputs come down. So they cost no message of
// their own, and the root reduces in rank order.

#include <cstring>
#include <vector>

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"

namespace stayline::host {
namespace {

using ByteVector = std::vector<std::byte>;

absl::Status WrongSize() { return Error(kCorrupt, "a rank sent more or less than was due"); }

void AppendTo(ByteVector& all, Bytes bytes) { all.insert(all.end(), bytes.begin(), bytes.end()); }

absl::StatusOr<ByteVector> PassOn(Bytes all) { return ByteVector(all.begin(), all.end()); }

// Copies the front of `bytes` into `to`, and takes it off.
absl::Status TakeFront(Bytes& bytes, MutableBytes to) {
  if (bytes.size() < to.size()) return WrongSize();
  std::ranges::copy(bytes.first(to.size()), to.begin());
  bytes = bytes.subspan(to.size());
  return absl::OkStatus();
}

absl::Status ReduceAtRoot(Context& context, const Operands& operands) {
  ByteVector own;
  for (const Buffer& input : operands.inputs) AppendTo(own, MemoryOf(input));
  const auto reduce = [&](Bytes all) -> absl::StatusOr<ByteVector> {
    if (all.size() != own.size() * context.roster().size()) return WrongSize();
    std::vector<Addend> addends;
    for (const Descriptor& theirs : context.descriptors()) {
      addends.push_back(AddendOf(theirs, all.data() + (own.size() * addends.size())));
    }
    ByteVector result(own.size());
    const Buffer& type = operands.inputs[0];
    stayline::Reduce(addends, context.descriptors()[0].reduce_op,
                     {result.data(), result.size() / type.element_size(), type.dtype});
    return result;
  };
  ASSIGN_OR_RETURN(Bytes result, context.ThroughRoot(own, reduce));
  if (result.size() != own.size()) return WrongSize();
  if (operands.inputs.size() > 1) {
    result = result.subspan(TotalBytes(std::span(operands.inputs).first(context.roster().rank())));
  }
  return operands.outputs.empty() ? absl::OkStatus()
                                  : TakeFront(result, MemoryOf(operands.outputs[0]));
}

// A broadcast, or an all-gather.
absl::Status CopyThroughRoot(Context& context, const Operands& operands, bool gives) {
  ASSIGN_OR_RETURN(Bytes all,
                   context.ThroughRoot(gives ? MemoryOf(operands.inputs[0]) : Bytes(), PassOn));
  for (const Buffer& output : operands.outputs) RETURN_IF_ERROR(TakeFront(all, MemoryOf(output)));
  return absl::OkStatus();
}

// Each part travels behind its address, and every rank picks out its own.
absl::Status ExchangeThroughRoot(Context& context, const Operands& plan) {
  struct Address {
    uint16_t from;
    uint16_t to;
    uint32_t bytes;
  };
  const Roster& roster = context.roster();
  ByteVector own;
  for (int to = 0; to < roster.size(); ++to) {
    const Bytes part = MemoryOf(plan.inputs[to]);
    if (part.empty()) continue;
    AppendTo(own, BytesOf(Address{static_cast<uint16_t>(roster.rank()), static_cast<uint16_t>(to),
                                  static_cast<uint32_t>(part.size())}));
    AppendTo(own, part);
  }
  ASSIGN_OR_RETURN(Bytes all, context.ThroughRoot(own, PassOn));
  for (Address address = {}; !all.empty();) {
    RETURN_IF_ERROR(TakeFront(all, MutableBytesOf(address)));
    if (address.bytes > all.size() || address.from >= plan.outputs.size()) return WrongSize();
    Bytes part = all.first(address.bytes);
    all = all.subspan(address.bytes);
    if (Rank(address.to) == roster.rank()) {
      RETURN_IF_ERROR(TakeFront(part, MemoryOf(plan.outputs[address.from])));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunThroughRoot(Context& context, const Operation& operation,
                            const Operands& operands) {
  const Roster& roster = context.roster();
  if (IsReduction(operation.kind)) return ReduceAtRoot(context, operands);
  if (IsExchange(operation.kind)) {
    return ExchangeThroughRoot(context, ForEveryPair(operands, operation, roster.size()));
  }
  return CopyThroughRoot(context, operands,
                         operation.kind == OpKind::kAllGather || operation.root == roster.rank());
}

}  // namespace stayline::host
