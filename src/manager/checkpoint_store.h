// One shard's checkpoints, in the places that protocol::Folder names. It decides nothing, and does
// not know of the other shards: protocol/saving.h and restoring.h do both.

#ifndef STAYLINE_MANAGER_CHECKPOINT_STORE_H_
#define STAYLINE_MANAGER_CHECKPOINT_STORE_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "checkpoint/background_write.h"
#include "checkpoint/folder.h"
#include "checkpoint/shard_files.h"
#include "checkpoint/snapshot_store.h"
#include "heal/restoration.h"
#include "protocol/actions.h"

namespace stayline {

// For one thread at a time.
class CheckpointStore {
 public:
  // As in ManagerOptions.
  struct Options {
    checkpoint::Owner owner;
    bool resume_anyway = false;
    absl::Duration timeout;
  };

  explicit CheckpointStore(Options options) : options_(std::move(options)) {}

  const checkpoint::Owner& owner() const { return options_.owner; }

  // `folder` is kJob or kRun.
  const checkpoint::Folder& Use(protocol::Folder folder, const std::filesystem::path& path);
  // Those in use, the job's first.
  std::vector<protocol::Folder> folders() const;
  bool has_job_folder() const { return job_folder_.has_value(); }
  // `folder` is not kMemory.
  checkpoint::Folder Get(protocol::Folder folder) const;
  protocol::result::Checkpoints List(absl::Duration patience = absl::InfiniteDuration()) const;
  std::string PathOf(protocol::Folder folder, const Version& version) const;

  // The launcher's memory. `job` is as in SnapshotStore::Label.
  void UseStore(checkpoint::SnapshotStore store, uint64_t job);
  // 0 if there is none.
  uint32_t store_id() const { return store_.has_value() ? store_->id() : 0; }
  absl::StatusOr<checkpoint::SnapshotStore::Snapshot> Claim(const Version& version,
                                                            uint64_t size) const;
  std::vector<checkpoint::Extent> Reserve(uint64_t size) const;
  void Seal(const checkpoint::SnapshotStore::Snapshot& snapshot) const;
  void ClearStore() const;

  void BeginWrite(protocol::Folder folder, const checkpoint::BackgroundWrite::Options& options,
                  std::shared_ptr<checkpoint::Spool> bytes);
  // Whether a write still has a thread.
  bool is_writing() const;
  // Whether one that has been given up is still waiting for that folder's disk.
  bool IsStuck(protocol::Folder folder) const;
  // The one that was begun last.
  checkpoint::BackgroundWrite& write() const { return *writes_.back(); }
  void EndWrite();

  // Reads the file through. Gives kAborted if it is missing, and kCorrupt if it is damaged. If it
  // is whole, `progress` is cleared, for the file is going to overwrite what a heal has brought.
  absl::StatusOr<std::unique_ptr<heal::Restoration>> Open(
      const protocol::action::OpenCheckpoint& wanted, const heal::Registry& registry,
      heal::Progress& progress, const checkpoint::OnProgress& on_progress) const;

 private:
  checkpoint::SnapshotStore::Label LabelOf(const Version& version) const;
  // This shard's file. If there is none since the checkpoint has fewer shards, the first one's.
  absl::StatusOr<checkpoint::ShardFile> Find(const protocol::action::OpenCheckpoint& wanted) const;
  absl::StatusOr<heal::Restoration::Origin> Read(checkpoint::Reader file,
                                                 const heal::Registry& registry,
                                                 const checkpoint::OnProgress& on_progress) const;
  absl::StatusOr<heal::Restoration::Origin> Reshard(
      const std::string& path, const heal::Registry& registry,
      const checkpoint::OnProgress& on_progress) const;

  Options options_;
  std::optional<checkpoint::Folder> job_folder_;
  std::optional<checkpoint::Folder> run_folder_;
  std::optional<checkpoint::SnapshotStore> store_;
  uint64_t job_in_store_ = 0;
  // The last is the present one. Any others have been ended, and are waiting for their disks.
  std::vector<std::unique_ptr<checkpoint::BackgroundWrite>> writes_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CHECKPOINT_STORE_H_
