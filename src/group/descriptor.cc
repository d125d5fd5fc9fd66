#include "group/descriptor.h"

#include <bit>

#include "absl/strings/str_cat.h"

#include "base/hash.h"
#include "device/memory.h"

namespace stayline {
namespace {

static_assert(sizeof(Descriptor) == 64);

// In these a rank knows only the counts that it sends and receives itself. The algorithm checks
// them.
bool HasPairwiseCounts(OpKind kind) {
  return kind == OpKind::kGather || kind == OpKind::kScatter || kind == OpKind::kAllToAll;
}

}  // namespace

Descriptor Descriptor::Of(const Operation& operation, const Operands& operands, int64_t sequence) {
  const OpKind kind = operation.kind;
  Descriptor descriptor = {.sequence = IsPointToPoint(kind) ? operation.tag : sequence,
                           .kind = kind};
  if (HasRoot(kind)) descriptor.root = operation.root;
  if (IsReduction(kind)) {
    descriptor.reduce_op = operation.reduce_op;
    descriptor.weight = operation.weight;
    descriptor.scale_bits = std::bit_cast<uint64_t>(operation.scale);
  }
  const Buffers& side =
      operands.inputs.size() > operands.outputs.size() ? operands.inputs : operands.outputs;
  for (const Buffer& buffer : side) {
    descriptor.dtype = buffer.dtype;
    descriptor.element_size = static_cast<uint32_t>(buffer.element_size());
    descriptor.count += buffer.count;
    if (side.size() > 1) descriptor.split = Hash(BytesOf(buffer.count), descriptor.split);
  }
  return descriptor;
}

std::string Descriptor::ToString() const {
  if (IsPointToPoint(kind)) {
    return absl::StrCat(Name(kind), " ", ShapeOf(shape()), kind == OpKind::kSend ? " to" : " from",
                        " rank ", root, ", tag ", sequence);
  }
  std::string text = absl::StrCat(Name(kind), " #", sequence);
  if (kind != OpKind::kBarrier) absl::StrAppend(&text, " ", ShapeOf(shape()));
  if (IsReduction(kind)) absl::StrAppend(&text, " ", Name(reduce_op));
  if (HasRoot(kind)) absl::StrAppend(&text, " root ", root);
  return text;
}

std::optional<Difference> Compare(const Descriptor& ours, const Descriptor& theirs) {
  const auto differ = [](const char* subject, const auto& a, const auto& b) {
    return Difference{subject, absl::StrCat(a), absl::StrCat(b)};
  };
  if (ours.sequence != theirs.sequence) {
    return differ("the operation's number", ours.sequence, theirs.sequence);
  }
  if (ours.kind != theirs.kind) return differ("the operation", Name(ours.kind), Name(theirs.kind));
  if (ours.root != theirs.root) return differ("the root", ours.root, theirs.root);
  if (ours.dtype != theirs.dtype || ours.element_size != theirs.element_size) {
    return differ("the dtype", TypeName(ours.shape()), TypeName(theirs.shape()));
  }
  if (ours.reduce_op != theirs.reduce_op) {
    return differ("the operator", Name(ours.reduce_op), Name(theirs.reduce_op));
  }
  if (HasPairwiseCounts(ours.kind)) return std::nullopt;
  if (ours.count != theirs.count) return differ("the count", ours.count, theirs.count);
  if (ours.split != theirs.split) return differ("the count for each rank", "one split", "another");
  return std::nullopt;
}

}  // namespace stayline
