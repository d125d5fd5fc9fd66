// The one way in which registered state is read, for joiners, for checkpoints and for the audit.
// Between two Resets the program's save hooks run at most once, so all three see the same state.
// For the training thread only.

#ifndef STAYLINE_HEAL_CAPTURE_H_
#define STAYLINE_HEAL_CAPTURE_H_

#include <optional>
#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "heal/registry.h"
#include "heal/snapshot.h"

namespace stayline::heal {

// Hooks may run collectives among a replica's shards, so all shards must read and Reset alike. For
// the same reason a hook that has failed is not tried again before a Reset.
class StateCapture {
 public:
  // Good until the next Reset.
  struct Entry {
    const Piece* piece;
    const StateBuffer* buffer;
  };

  // Each read waits for the streams of its buffers that are on a GPU, for up to `timeout`.
  explicit StateCapture(const Registry& registry, absl::Duration timeout = absl::InfiniteDuration())
      : registry_(registry), timeout_(timeout) {}

  // Views of the replicated buffers, and copies of the others. The result outlasts a Reset.
  absl::StatusOr<Snapshot> Whole(const Version& version, const std::stop_token& stop = {});
  // The replicated buffers, by piece and then by name. It copies nothing.
  absl::StatusOr<std::vector<Entry>> Replicated();

  // Call it before the state may change.
  void Reset();

 private:
  absl::Status RunHooksOnce();

  const Registry& registry_;
  const absl::Duration timeout_;
  std::optional<absl::StatusOr<Snapshot>> views_;
  std::optional<Snapshot> whole_;
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_CAPTURE_H_
