// The launcher's side of the memory tier: it owns the store that the replicas put their snapshots
// in, and saves the last of those when a run stops before its end.

#ifndef STAYLINE_CLI_MEMORY_TIER_H_
#define STAYLINE_CLI_MEMORY_TIER_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "cli/outcome.h"

#include "checkpoint/snapshot_store.h"

namespace stayline::cli {

class MemoryTier {
 public:
  // `fallback` is for when the replicas' own folder fails, and may be empty.
  MemoryTier(bool enabled, std::filesystem::path fallback);

  // For the replicas. Empty if there is no store.
  std::string path() const { return store_.has_value() ? store_->path() : ""; }

  // Writes the newest that all shards have, and notes it in `outcome`; unless that or the folder
  // has a checkpoint as new, or other machines train on from `carried_on`, a later step. Then the
  // store is cleared.
  void SaveLastSnapshot(int64_t carried_on, Outcome& outcome) const;

 private:
  const std::filesystem::path fallback_;
  std::optional<checkpoint::SnapshotStore> store_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_MEMORY_TIER_H_
