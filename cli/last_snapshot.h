// What the launcher does with its snapshots when a run stops before its end.

#ifndef STAYLINE_CLI_LAST_SNAPSHOT_H_
#define STAYLINE_CLI_LAST_SNAPSHOT_H_

#include <cstdint>
#include <filesystem>

#include "cli/outcome.h"

#include "checkpoint/snapshot_store.h"

namespace stayline::cli {

// Writes the newest that all shards have, and notes it in `outcome`; unless that or the folder has
// a checkpoint as new, or replicas on other machines train on from `carried_on`, a later step. It
// goes where its replica would have saved it, or failing that to `fallback`, which may be empty.
// Then the store is cleared.
void SaveLastSnapshot(const checkpoint::SnapshotStore& store, const std::filesystem::path& fallback,
                      int64_t carried_on, Outcome& outcome);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_LAST_SNAPSHOT_H_
