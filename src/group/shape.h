// What each kind of operation requires of its buffers, for every backend and variant alike.

#ifndef STAYLINE_GROUP_SHAPE_H_
#define STAYLINE_GROUP_SHAPE_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"

#include "stayline/operation.h"

namespace stayline {

inline constexpr int64_t kMaxWeight = int64_t{1} << 48;

using Buffers = absl::InlinedVector<Buffer, 8>;

bool IsReduction(OpKind kind);
inline bool IsPointToPoint(OpKind kind) { return kind == OpKind::kSend || kind == OpKind::kRecv; }
// Whether Operation::root means anything.
bool HasRoot(OpKind kind);

// Whether a rank knows only the counts that it sends and receives itself.
inline bool IsExchange(OpKind kind) {
  return kind == OpKind::kGather || kind == OpKind::kScatter || kind == OpKind::kAllToAll;
}

// The buffers that a rank reads and writes in an operation. Either list has none, one, or one for
// each rank. All have one type and one device.
struct Operands {
  Buffers inputs;
  Buffers outputs;

  // Any one of them; an empty one on the host if there is none.
  Buffer any() const {
    if (!inputs.empty()) return inputs[0];
    return outputs.empty() ? Buffer() : outputs[0];
  }

  template <typename Function>
  void ForEach(const Function& function) const {
    for (const Buffer& input : inputs) function(input);
    for (const Buffer& output : outputs) function(output);
  }
};

// kBadArgument or kUnsupported unless `rank` of a group of `size` can run `operation`. The members
// of a batch are not looked at.
absl::Status Validate(const Operation& operation, Rank rank, int size, Operands& operands);

// Whether they are equal parts of one run of memory, in order.
bool IsOneRun(const Buffers& parts);

// Whether this is an all-to-all in which some output is the input for the same rank.
bool SwapsInPlace(const Operands& operands);

// The operands of an exchange, with an input and an output for every rank; most may be empty.
Operands ForEveryPair(const Operands& operands, const Operation& exchange, int size);

}  // namespace stayline

#endif  // STAYLINE_GROUP_SHAPE_H_
