#include "cli/memory_tier.h"

#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "base/abandonable.h"
#include "base/log.h"
#include "base/status.h"
#include "checkpoint/background_write.h"
#include "checkpoint/shard_files.h"

namespace stayline::cli {
namespace {

using checkpoint::SnapshotStore;
using protocol::WriteStage;

// For a disk that does not move, while the user waits.
constexpr absl::Duration kPatience = absl::Seconds(30);

// By shard. Empty unless all have it.
std::vector<SnapshotStore::Snapshot> OpenAll(const SnapshotStore& store,
                                             SnapshotStore::Label label) {
  std::vector<SnapshotStore::Snapshot> shards;
  for (label.shard = 0; label.shard < label.shard_count; ++label.shard) {
    absl::StatusOr<SnapshotStore::Snapshot> snapshot = store.Open(label);
    if (!snapshot.ok()) return {};
    shards.push_back(*std::move(snapshot));
  }
  return shards;
}

absl::Status AwaitAll(const std::list<checkpoint::BackgroundWrite>& writes, WriteStage stage) {
  for (const checkpoint::BackgroundWrite& write : writes) {
    const protocol::result::Write result =
        write.Await({stage, absl::InfiniteDuration(), kPatience});
    RETURN_IF_ERROR(result.status);
    if (result.stage < stage) return Error(kDeadline, result.path, ": the disk has stalled");
  }
  return absl::OkStatus();
}

absl::Status WriteShards(const std::vector<SnapshotStore::Snapshot>& shards,
                         const std::filesystem::path& folder) {
  std::list<checkpoint::BackgroundWrite> writes;
  for (const auto& [label, bytes] : shards) {
    ASSIGN_OR_RETURN(const checkpoint::Reader reader, checkpoint::Reader::Open(bytes, ""));
    writes.emplace_back(checkpoint::Folder(folder, reader.owner()),
                        checkpoint::BackgroundWrite::Options{label.version},
                        std::make_shared<checkpoint::Spool>(bytes));
  }
  RETURN_IF_ERROR(AwaitAll(writes, WriteStage::kDrafted));
  for (checkpoint::BackgroundWrite& write : writes) write.Publish();
  return AwaitAll(writes, WriteStage::kPublished);
}

void Save(const std::vector<SnapshotStore::Snapshot>& shards, const std::filesystem::path& fallback,
          Outcome& outcome) {
  const SnapshotStore::Label& label = shards[0].label;
  const int64_t step = label.version.step;
  if (step <= outcome.saved_step || label.folder.empty()) return;
  std::vector<std::filesystem::path> folders = {label.folder};
  if (!fallback.empty() && fallback != label.folder) folders.push_back(fallback);
  // Another launcher's replica may have saved.
  const auto newest = [folder = label.folder] {
    const auto files = checkpoint::OpenShardFiles(folder);
    return files.ok() ? files->front().reader.manifest().version.step : Step();
  };
  if (const std::optional<Step> found = RunOrAbandon(kPatience, newest); found >= step) {
    outcome.saved_step = *found;
    outcome.saved_in = label.folder;
    return;
  }
  for (const std::filesystem::path& folder : folders) {
    const absl::Status written = WriteShards(shards, folder);
    if (written.ok()) {
      LogInfo("saved step ", step, " from memory to ", folder.native());
      outcome.saved_step = step;
      outcome.saved_in = folder;
      return;
    }
    LogWarning("the snapshot of step ", step, " was not saved: ", written.message());
  }
}

}  // namespace

MemoryTier::MemoryTier(bool enabled, std::filesystem::path fallback)
    : fallback_(std::move(fallback)) {
  if (!enabled) return;
  const absl::StatusOr<SnapshotStore> store = SnapshotStore::Create();
  if (store.ok()) {
    store_ = *store;
  } else {
    LogWarning("no snapshots are kept in memory: ", store.status().message());
  }
}

void MemoryTier::SaveLastSnapshot(int64_t carried_on, Outcome& outcome) const {
  if (!store_.has_value()) return;
  const std::vector<SnapshotStore::Label> labels = store_->List(0);
  for (const SnapshotStore::Label& label : labels) {
    const std::vector<SnapshotStore::Snapshot> shards = OpenAll(*store_, label);
    if (shards.empty()) continue;
    if (label.version.step >= carried_on) Save(shards, fallback_, outcome);
    break;
  }
  for (const SnapshotStore::Label& label : labels) store_->Clear(label.job);
}

}  // namespace stayline::cli
