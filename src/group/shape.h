// What each kind of operation requires of its buffers, for every backend and variant alike.

#ifndef STAYLINE_GROUP_SHAPE_H_
#define STAYLINE_GROUP_SHAPE_H_

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"

#include "stayline/operation.h"

namespace stayline {

using Buffers = absl::InlinedVector<Buffer, 8>;

bool IsReduction(OpKind kind);
inline bool IsPointToPoint(OpKind kind) { return kind == OpKind::kSend || kind == OpKind::kRecv; }
// Whether Operation::root means anything.
bool HasRoot(OpKind kind);

// kBadArgument or kUnsupported unless `rank` of a group of `size` can run `operation`.
absl::Status Validate(const Operation& operation, Rank rank, int size);

// The buffers that a rank reads and writes in a valid operation. Either list has none, one, or one
// for each rank.
struct Operands {
  Operands(const Operation& operation, Rank rank, int size);

  Buffers inputs;
  Buffers outputs;
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_SHAPE_H_
