// A wrapper around any ProcessGroup, for tests. Thread-safe, as they all are.

#ifndef STAYLINE_FAULT_INJECTING_PROCESS_GROUP_H_
#define STAYLINE_FAULT_INJECTING_PROCESS_GROUP_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/time/time.h"

#include "stayline/process_group.h"

namespace stayline {

struct Fault {
  enum class Kind : uint8_t {
    // The operation fails with kPeerLost, and the peers lose this rank, as if its link had broken.
    kFail,
    // Submit holds the operation back for `stall`, as a slow or hung rank would. An Abort ends the
    // stall, and so does the timeout, with kDeadline.
    kStall,
    // Configure fails with kPeerLost, without contacting the peers.
    kFailConfigure,
  };

  Kind kind = Kind::kFail;
  // Operations, or calls of Configure, to let through first.
  int64_t after = 0;
  // If set, operations of other kinds neither count nor suffer.
  std::optional<OpKind> only = {};
  absl::Duration stall = absl::InfiniteDuration();
};

// Passes everything on to another group, except when told to fail. For testing a program's
// recovery.
class FaultInjectingProcessGroup : public ProcessGroup {
 public:
  // `inner` must not be null.
  static std::shared_ptr<FaultInjectingProcessGroup> Create(std::shared_ptr<ProcessGroup> inner);

  // Arms a fault, which fires once. It outlasts Configure, and several may be armed.
  virtual void Inject(const Fault& fault) = 0;

  // How many faults have fired, so that a test can tell that it tested something.
  virtual int fired() const = 0;
};

}  // namespace stayline

#endif  // STAYLINE_FAULT_INJECTING_PROCESS_GROUP_H_
