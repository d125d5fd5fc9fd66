// Resuming from a checkpoint whose state was divided otherwise among shards. Only the program knows
// how, so its hooks get the files of all.

#ifndef STAYLINE_CHECKPOINT_RESHARDING_H_
#define STAYLINE_CHECKPOINT_RESHARDING_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "checkpoint/shard_files.h"
#include "heal/registry.h"

namespace stayline::checkpoint {

// Whether some state that can be resharded has another signature in `saved`.
bool WantsResharding(const heal::Registry& registry, const heal::Snapshot& saved);

// For the training thread.
class Resharding {
 public:
  // `files` is by shard. `registry` outlives it.
  Resharding(const heal::Registry& registry, std::vector<ShardFile> files, OnProgress on_progress);

  // What is left to compare with the registered state: the names, the settings, and all of any
  // state that has no hook for this. Gives kRanksDisagree if such state depends on the shards.
  absl::StatusOr<heal::Snapshot> Manifest() const;
  absl::Status Load() const;

 private:
  std::vector<SavedState> ShardsOf(const std::string& name) const;

  const heal::Registry& registry_;
  std::shared_ptr<const std::vector<ShardFile>> files_;
  OnProgress on_progress_;
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_RESHARDING_H_
