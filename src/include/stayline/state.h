// The state that a replica copies from its peers when it heals: named buffers and small metadata.

#ifndef STAYLINE_STATE_H_
#define STAYLINE_STATE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "stayline/buffer.h"

namespace stayline {

enum class StateKind : uint8_t {
  // The same on every replica, such as weights. Peers read it in place during a step, so it may
  // change only between Commit and the next StartStep. The audit compares it.
  kReplicated,
  // May differ between replicas and change during a step, such as BatchNorm statistics. A joiner
  // gets a snapshot of one peer's, and the audit passes it over.
  kCopied,
};

// The buffer may be on any GPU, and on another device than a peer's. Healing comes after all that
// its stream holds, and is over when StartStep returns.
struct StateBuffer {
  std::string name = {};
  Buffer buffer = {};
  StateKind kind = StateKind::kReplicated;
};

// One registered piece of state, as it stands.
struct State {
  std::vector<StateBuffer> buffers = {};
  // Counters, seeds and the like, in any encoding. All pieces together may have up to 16 MiB.
  std::string metadata = {};
  // Released once nothing can touch the buffers.
  std::shared_ptr<void> keep_alive = {};
};

// Describes state that is more than one fixed buffer. The hooks run on the training thread, inside
// StartStep or Finish, and `save` also inside Commit, for the audit. They must not call the
// Manager. An error from one is returned from there, as kBadArgument.
struct StateHooks {
  // Says what has to be equal for two replicas to exchange this state, such as a model's shape.
  // A replica whose signature differs from the job's is refused.
  std::string signature = {};

  // Required. Returns views of the present state.
  std::function<absl::StatusOr<State>()> save = {};

  // For state whose buffers come into being as training goes. Given a peer's state, whose buffers
  // have names, types and counts but no memory, returns the buffers to fill. By default those of
  // `save` are filled.
  std::function<absl::StatusOr<State>(const State& incoming)> allocate = {};

  // Called when the buffers have been filled, with the peer's metadata.
  std::function<absl::Status(const std::string& metadata)> load = {};
};

}  // namespace stayline

#endif  // STAYLINE_STATE_H_
