#include "checkpoint/shard_files.h"

#include <system_error>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "checkpoint/folder.h"

namespace stayline::checkpoint {
namespace {

absl::StatusOr<ShardFile> Whole(const std::string& path, absl::StatusOr<Reader> reader) {
  RETURN_IF_ERROR(Annotate(reader.ok() ? reader->CheckSize() : reader.status(), path));
  return ShardFile{path, *std::move(reader)};
}

absl::StatusOr<std::vector<ShardFile>> OpenWithSiblings(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(ShardFile given, Whole(path, Reader::Open(path)));
  const Version version = given.reader.manifest().version;
  const int own = given.reader.owner().shard;
  std::vector<ShardFile> files;
  for (Owner owner = {given.reader.owner().job, 0, given.reader.owner().shard_count};
       owner.shard < owner.shard_count; ++owner.shard) {
    if (owner.shard == own) continue;
    const std::string sibling = Folder(path.parent_path(), owner).PathOf(version);
    ASSIGN_OR_RETURN(ShardFile file, Whole(sibling, Reader::Open(sibling, owner)));
    if (file.reader.manifest().version != version) {
      return Error(kCorrupt, sibling, ": it holds another step");
    }
    files.push_back(std::move(file));
  }
  files.insert(files.begin() + own, std::move(given));
  return files;
}

}  // namespace

absl::StatusOr<std::vector<ShardFile>> OpenShardFiles(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_status kind = std::filesystem::status(path, error);
  if (error) return Error(kBadArgument, path.native(), ": ", error.message());
  if (std::filesystem::is_regular_file(kind)) return OpenWithSiblings(path);

  const Folder of_first_shard(path, {});
  ASSIGN_OR_RETURN(const std::vector<Version> versions, of_first_shard.List());
  std::vector<absl::Status> failures;
  for (const Version& version : versions) {
    absl::StatusOr<std::vector<ShardFile>> files = OpenWithSiblings(of_first_shard.PathOf(version));
    if (files.status().code() == kUnsupported) return files;
    if (!files.ok()) {
      failures.push_back(files.status());
      continue;
    }
    for (const absl::Status& failure : failures) {
      LogWarning("a checkpoint is passed over: ", failure.message());
    }
    return files;
  }
  if (!failures.empty()) return failures[0];
  return Error(kBadArgument, path.native(),
               " holds no checkpoint; if one was renamed, give that file");
}

}  // namespace stayline::checkpoint
