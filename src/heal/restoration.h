// Replacing a shard's registered state, from its peers or from a file. That goes in stages, so that
// the shards of a replica can take each together: their hooks may run collectives.

#ifndef STAYLINE_HEAL_RESTORATION_H_
#define STAYLINE_HEAL_RESTORATION_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "heal/progress.h"
#include "heal/pull.h"
#include "heal/registry.h"

namespace stayline::heal {

// For the training thread. Call the stages in their order, until one fails.
class Restoration {
 public:
  struct Origin {
    Snapshot manifest;
    // Whether `manifest` fits the registered state. It may change it so that it does.
    std::function<absl::Status(Snapshot& manifest)> check;
    // Fills buffers that are shaped like the manifest's.
    std::function<absl::Status(const std::vector<StateBuffer>& targets)> read;
    absl::Duration timeout;  // For the buffers' streams.
    std::stop_token stop = {};
    std::function<void()> on_progress = [] {};
    // In place of the `load` hooks.
    std::function<absl::Status()> load = {};
  };

  // `progress` outlives it, and then has what the next one can go on from.
  Restoration(const Registry& registry, Origin origin, Progress& progress);
  // Connects to the sources, and fetches their manifests.
  static absl::StatusOr<std::unique_ptr<Restoration>> FromPeers(const Registry& registry,
                                                                const PullOptions& options,
                                                                Progress& progress);

  size_t missing_bytes() const { return origin_.manifest.bytes() - progress_.bytes(); }

  absl::Status Check() { return origin_.check(origin_.manifest); }
  // Optional. It keeps the old state until all of the new has come, at the price of holding both.
  absl::Status Copy();
  // From here on the old state is gone. A copy that an earlier one has begun is completed first.
  absl::Status Overwrite();
  absl::Status Load();

 private:
  const Registry& registry_;
  Origin origin_;
  Progress& progress_;
  std::optional<std::vector<StateBuffer>> copied_;
  Snapshot own_;
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_RESTORATION_H_
