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

// One shard's part of a piece of state, in a checkpoint.
struct SavedState {
  std::string signature = {};
  // Its buffers have names, types and counts, but no memory.
  State state = {};
  // Fills host memory with the whole of the buffer of that index.
  std::function<absl::Status(size_t index, const Buffer& target)> read = {};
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

  // Replaces this shard's state by its part of a checkpoint that has another number of shards, or
  // other signatures. It gets what each of those shards has saved, and takes the place of
  // `allocate` and `load`. Without it, only state that has no buffers and is the same on all shards
  // resumes so.
  std::function<absl::Status(const std::vector<SavedState>& shards)> reshard = {};
};

}  // namespace stayline

#endif  // STAYLINE_STATE_H_
