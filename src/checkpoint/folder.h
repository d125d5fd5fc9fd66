// One shard's files in a folder of checkpoints. It touches no file that it would not have named so.

#ifndef STAYLINE_CHECKPOINT_FOLDER_H_
#define STAYLINE_CHECKPOINT_FOLDER_H_

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "checkpoint/file.h"
#include "stayline/ids.h"

namespace stayline::checkpoint {

class Folder {
 public:
  // `path` is absolute. Nothing is touched yet.
  Folder(std::filesystem::path path, Owner owner)
      : path_(std::move(path)), owner_(std::move(owner)) {}

  // Creates it if need be, and checks that it can be written to.
  absl::Status Prepare() const;

  const std::filesystem::path& path() const { return path_; }
  const Owner& owner() const { return owner_; }
  std::string PathOf(const Version& version) const;

  // The versions that this shard has a file of, newest first. A folder that is missing has none.
  absl::StatusOr<std::vector<Version>> List() const;

  // Saving is: write to a new DraftPath, and Publish that in one step.
  std::string DraftPath(const Version& version) const;
  absl::Status Publish(const std::string& draft, const Version& version) const;

  // Removes the drafts of versions before `latest`, which writers that died have left.
  void RemoveDrafts(const Version& latest) const;
  // Removes the files of versions before `oldest`. Those of another job stay.
  void RemoveBefore(const Version& oldest) const;

 private:
  struct Entry {
    Version version;
    std::filesystem::path path;
    bool draft = false;
  };

  absl::StatusOr<std::vector<Entry>> Scan() const;

  std::filesystem::path path_;
  Owner owner_;
};

bool IsSameFolder(const std::filesystem::path& one, const std::filesystem::path& other);

// Removes the checkpoints and drafts of all shards, and then the folder if that leaves it empty.
void RemoveFolder(const std::filesystem::path& path);

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_FOLDER_H_
