#include "backends/host/descriptor.h"

#include "absl/strings/str_cat.h"

#include "base/hash.h"
#include "group/shape.h"

namespace stayline::host {

Descriptor Descriptor::Of(const Operation& operation, uint64_t sequence, int size) {
  Descriptor descriptor = {.sequence = sequence, .kind = operation.kind};
  if (operation.kind == OpKind::kBarrier) return descriptor;
  descriptor.dtype = operation.outputs[0].dtype;
  for (const Buffer& output : operation.outputs) descriptor.count += output.count;
  if (operation.kind == OpKind::kAllReduce) descriptor.reduce_op = operation.reduce_op;
  if (operation.kind == OpKind::kBroadcast) descriptor.root = operation.root;
  if (operation.kind == OpKind::kAllGather) {
    for (int rank = 0; rank < size; ++rank) {
      const size_t share = PartOf(operation.outputs, Rank(rank), size).count;
      descriptor.split = Hash(BytesOf(share), descriptor.split);
    }
  }
  return descriptor;
}

Difference Compare(const Descriptor& ours, const Descriptor& theirs) {
  const auto numbers = [](const char* subject, auto a, auto b) {
    return Difference{subject, absl::StrCat(a), absl::StrCat(b)};
  };
  if (ours.sequence != theirs.sequence) {
    return numbers("the operation's number", ours.sequence, theirs.sequence);
  }
  if (ours.kind != theirs.kind) return {"the operation", Name(ours.kind), Name(theirs.kind)};
  if (ours.dtype != theirs.dtype) return {"the dtype", Name(ours.dtype), Name(theirs.dtype)};
  if (ours.count != theirs.count) return numbers("the count", ours.count, theirs.count);
  if (ours.reduce_op != theirs.reduce_op) {
    return {"the operator", Name(ours.reduce_op), Name(theirs.reduce_op)};
  }
  if (ours.root != theirs.root) return numbers("the root", ours.root, theirs.root);
  return {"the count of each rank", "one split", "another"};
}

}  // namespace stayline::host
