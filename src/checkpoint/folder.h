// One shard's files in a folder of checkpoints. It touches no file that it would not have named so.

#ifndef STAYLINE_CHECKPOINT_FOLDER_H_
#define STAYLINE_CHECKPOINT_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <optional>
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

  // Saving a file or a part is: write to a new DraftOf its path, and Publish that in one step.
  static std::string DraftOf(const std::string& path);
  absl::Status Publish(const std::string& draft, const std::string& path) const;
  // Of all drafts of `path` together, if there are any.
  std::optional<uint64_t> DraftSize(const std::string& path) const;

  // Removes what writers that died have left of versions before `latest`: drafts, and parts of no
  // file.
  void RemoveDrafts(const Version& latest) const;
  // Removes the parts of `version`, unless it has its file.
  void RemoveParts(const Version& version) const;
  // Removes the files of versions before `oldest`. Those of another job stay. Shard 0 also removes
  // those of shards that the job no longer has.
  void RemoveBefore(const Version& oldest) const;

 private:
  struct Entry {
    enum class Kind : uint8_t { kFile, kDraft, kPart };

    Version version;
    std::filesystem::path path;
    Kind kind = Kind::kFile;
  };

  absl::StatusOr<std::vector<Entry>> Scan() const;
  void RemoveIfOrphan(const Entry& part) const;
  // Returns the greatest number of shards that a file has named.
  int RemoveOwnBefore(const Version& oldest) const;

  std::filesystem::path path_;
  Owner owner_;
};

bool IsSameFolder(const std::filesystem::path& one, const std::filesystem::path& other);

// Removes the checkpoints and drafts of all shards, and then the folder if that leaves it empty.
void RemoveFolder(const std::filesystem::path& path);

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_FOLDER_H_
