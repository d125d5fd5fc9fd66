// What the launcher does with its snapshots when a run stops before its end.

#ifndef STAYLINE_CLI_LAST_SNAPSHOT_H_
#define STAYLINE_CLI_LAST_SNAPSHOT_H_

#include <filesystem>

#include "cli/outcome.h"

#include "checkpoint/snapshot_store.h"

namespace stayline::cli {

// Writes the newest that all shards have, unless `outcome` has a checkpoint as new, and notes it
// there. It goes where its replica would have saved it, or failing that to `fallback`, which may be
// empty. Then the store is cleared.
void SaveLastSnapshot(const checkpoint::SnapshotStore& store, const std::filesystem::path& fallback,
                      Outcome& outcome);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_LAST_SNAPSHOT_H_
