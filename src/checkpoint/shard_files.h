// Finds the files of all shards of one checkpoint, for a reader that is no part of a job.

#ifndef STAYLINE_CHECKPOINT_SHARD_FILES_H_
#define STAYLINE_CHECKPOINT_SHARD_FILES_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "checkpoint/file.h"

namespace stayline::checkpoint {

struct ShardFile {
  std::string path;
  Reader reader;
};

// `path` is the file of any shard, with the others beside it, or a folder. Of a folder it takes the
// newest checkpoint whose files are all there in their full length, and warns of any newer one.
// The result is by shard, and stays readable if a running job removes the files. Errors name them.
absl::StatusOr<std::vector<ShardFile>> OpenShardFiles(const std::filesystem::path& path);

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_SHARD_FILES_H_
