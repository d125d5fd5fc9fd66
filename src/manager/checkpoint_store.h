// One shard's checkpoint files, in the folders that protocol::Folder names. It decides nothing, and
// does not know of the other shards: protocol/saving.h and restoring.h do both.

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

#include "base/status.h"
#include "checkpoint/folder.h"
#include "heal/restoration.h"
#include "protocol/reports.h"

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

  // `folder` is not kAside.
  const checkpoint::Folder& Use(protocol::Folder folder, const std::filesystem::path& path);
  // Those in use, the job's first.
  std::vector<protocol::Folder> folders() const;
  checkpoint::Folder Get(protocol::Folder folder) const;
  protocol::result::Checkpoints List() const;

  // A file that is being written. Unless it has been published, it goes with this object.
  class Draft {
   public:
    Draft(checkpoint::Folder folder, const Version& version);
    Draft(const Draft&) = delete;
    Draft& operator=(const Draft&) = delete;
    ~Draft();

    // Where it is once it is published.
    std::string path() const { return folder_.PathOf(version_); }
    absl::Status Write(const heal::Snapshot& snapshot, const checkpoint::OnProgress& on_progress);
    absl::Status Publish() { return Annotate(folder_.Publish(draft_, version_), path()); }

   private:
    const checkpoint::Folder folder_;
    const Version version_;
    const std::string draft_;
  };

  // Reads the file through. Gives kAborted if it is missing, and kCorrupt if it is damaged. If it
  // is whole, `progress` is cleared, for the file is going to overwrite what a heal has brought.
  absl::StatusOr<std::unique_ptr<heal::Restoration>> Open(
      const std::string& path, const Version& version, const heal::Registry& registry,
      heal::Progress& progress, const checkpoint::OnProgress& on_progress) const;

 private:
  Options options_;
  std::optional<checkpoint::Folder> job_folder_;
  std::optional<checkpoint::Folder> run_folder_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CHECKPOINT_STORE_H_
