// The interface behind which a backend's buffers may be out of its reach. slices.h uses it.

#ifndef STAYLINE_GROUP_STAGER_H_
#define STAYLINE_GROUP_STAGER_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/bytes.h"
#include "device/bounce_buffer.h"
#include "stayline/operation.h"

namespace stayline {

// Brings an operation's buffers, piece by piece, to a backend that cannot address them: they are on
// a GPU and the backend is the host's, or they are in the parent of a Baby group's child.
class Stager {
 public:
  virtual ~Stager() = default;

  // It has WindowBytes. Other operations with the same StagingSlotOf use it before and after this
  // one.
  virtual MutableBytes window() const = 0;

  // Makes the copies in order, and returns when they are over.
  virtual absl::Status Copy(std::span<const CopyOp> copies, absl::Time deadline) = 0;

  // The same, but it may return as soon as the copies of the call before are over.
  virtual absl::Status BeginCopy(std::span<const CopyOp> copies, absl::Time deadline) {
    return Copy(copies, deadline);
  }
};

// Operations with the same number never move data at the same time: the collectives, the sends to
// one peer, and the receives from one.
inline int StagingSlotOf(const Operation& operation) {
  if (operation.kind == OpKind::kSend) return 1 + (2 * operation.root);
  return operation.kind == OpKind::kRecv ? 2 + (2 * operation.root) : 0;
}

}  // namespace stayline

#endif  // STAYLINE_GROUP_STAGER_H_
