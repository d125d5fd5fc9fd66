// One shard's state at one version, as a file. docs/checkpoints.md gives the format.

#ifndef STAYLINE_CHECKPOINT_FILE_H_
#define STAYLINE_CHECKPOINT_FILE_H_

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "heal/snapshot.h"
#include "heal/transfer.h"

namespace stayline::checkpoint {

inline constexpr uint32_t kFormat = 1;

// Whose state a file holds.
struct Owner {
  std::string job;
  int shard = 0;
  int shard_count = 1;
};

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
using OnProgress = std::function<void()>;

// Returns once all is on the disk. After an error, part of it may be.
absl::Status Write(const std::string& path, const Owner& owner, const heal::Snapshot& snapshot,
                   const OnProgress& on_progress);

// For one thread at a time. Errors are kCorrupt for a damaged file, kRanksDisagree for somebody
// else's, and kUnsupported for a later format. They do not name the file.
class Reader {
 public:
  // Reads and checks the header; the second also that the file is `owner`'s.
  static absl::StatusOr<Reader> Open(const std::string& path);
  static absl::StatusOr<Reader> Open(const std::string& path, const Owner& owner);

  const Owner& owner() const { return owner_; }
  const heal::Snapshot& manifest() const { return manifest_; }

  // That the file is as long as its header says. After that no buffer is larger than the file.
  absl::Status CheckSize() const;
  // Checks all the rest, and changes nothing.
  absl::Status Verify(const OnProgress& on_progress) const;
  // Fills `targets`, which are shaped like manifest().Buffers().
  absl::Status Into(const std::vector<StateBuffer>& targets, const OnProgress& on_progress) const;
  // Fills host memory with the buffer of that index alone.
  absl::Status Read(size_t index, MutableBytes target) const;

 private:
  explicit Reader(File file) : file_(std::move(file)) {}

  absl::Status ReadChunk(const heal::Request& request, MutableBytes target) const;

  File file_;
  Owner owner_;
  heal::Snapshot manifest_;
  std::vector<StateBuffer> buffers_;
  std::vector<uint64_t> offsets_;  // Of each of those in the file, and of its end.
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_FILE_H_
