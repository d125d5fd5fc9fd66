#include "group/descriptor.h"

#include <bit>

#include "absl/strings/str_cat.h"

#include "base/hash.h"
#include "device/memory.h"

namespace stayline {

static_assert(sizeof(Descriptor) == 64);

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
  descriptor.scattered = !IsOneRun(side);
  descriptor.quantized = operation.quantized;
  return descriptor;
}

uint64_t Descriptor::Fingerprint() const {
  const Descriptor shared = {.count = IsExchange(kind) ? 0 : count,
                             .split = IsExchange(kind) ? 0 : split,
                             .root = root,
                             .element_size = element_size,
                             .kind = kind,
                             .dtype = dtype,
                             .reduce_op = reduce_op,
                             .over_nccl = over_nccl,
                             .quantized = quantized};
  return Hash(BytesOf(shared));
}

std::string Descriptor::Payload() const {
  return absl::StrCat(ShapeOf(shape()), over_nccl ? " on a GPU" : "");
}

std::string Descriptor::ToString() const {
  if (IsPointToPoint(kind)) {
    return absl::StrCat(Name(kind), " ", Payload(), kind == OpKind::kSend ? " to " : " from ",
                        root < 0 ? "any rank" : absl::StrCat("rank ", root), ", tag ", sequence);
  }
  std::string text = absl::StrCat(Name(kind), " #", sequence);
  if (kind != OpKind::kBarrier) absl::StrAppend(&text, " ", Payload());
  if (IsReduction(kind)) absl::StrAppend(&text, " ", Name(reduce_op));
  if (quantized) absl::StrAppend(&text, " quantised");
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
  if (ours.over_nccl != theirs.over_nccl) {
    const auto place = [](const Descriptor& d) {
      return d.over_nccl ? "GPU memory" : "host memory";
    };
    return differ("where the buffers are", place(ours), place(theirs));
  }
  if (ours.root != theirs.root) return differ("the root", ours.root, theirs.root);
  if (ours.dtype != theirs.dtype || ours.element_size != theirs.element_size) {
    return differ("the dtype", TypeName(ours.shape()), TypeName(theirs.shape()));
  }
  if (ours.reduce_op != theirs.reduce_op) {
    return differ("the operator", Name(ours.reduce_op), Name(theirs.reduce_op));
  }
  if (ours.quantized != theirs.quantized) {
    const auto form = [](const Descriptor& d) { return d.quantized ? "8 bits" : "all bits"; };
    return differ("quantisation", form(ours), form(theirs));
  }
  if (IsExchange(ours.kind)) return std::nullopt;  // The algorithm checks its counts.
  if (ours.count != theirs.count) return differ("the count", ours.count, theirs.count);
  if (ours.split != theirs.split) return differ("the count for each rank", "one split", "another");
  return std::nullopt;
}

}  // namespace stayline
