// One shard's state at one version, as a file. docs/reference/checkpoint-format.md has the format.

#ifndef STAYLINE_CHECKPOINT_FILE_H_
#define STAYLINE_CHECKPOINT_FILE_H_

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "checkpoint/extent.h"
#include "heal/snapshot.h"
#include "heal/transfer.h"

namespace stayline::checkpoint {

// The latest. A checkpoint that is not divided into parts has format 1.
inline constexpr uint32_t kFormat = 2;

// Whose state a file holds.
struct Owner {
  std::string job;
  int shard = 0;
  int shard_count = 1;
};

using OnProgress = std::function<void()>;

// The start of a file, up to its buffers. Theirs need no memory.
absl::StatusOr<std::string> EncodeHeader(const Owner& owner, const heal::Snapshot& snapshot,
                                         int parts);

// Turns a snapshot into the bytes of a file of format 1. For any one thread, while the buffers stay
// valid.
class Encoder {
 public:
  using Sink = absl::FunctionRef<absl::Status(Bytes)>;
  using ChunkVisitor = absl::FunctionRef<void(const heal::Request&, Bytes)>;

  static absl::StatusOr<Encoder> For(const Owner& owner, const heal::Snapshot& snapshot);

  uint64_t size() const;
  // Gives `put` all of them in their order, until it fails. `on_chunk` sees what has been read.
  absl::Status Encode(Sink put, ChunkVisitor on_chunk = [](auto&&...) {}) const;

 private:
  Encoder(std::string header, std::vector<StateBuffer> buffers)
      : header_(std::move(header)), buffers_(std::move(buffers)) {}

  std::string header_;
  std::vector<StateBuffer> buffers_;
};

// For one thread at a time. Errors are kCorrupt for a damaged file, kRanksDisagree for somebody
// else's, and kUnsupported for a later format. They do not name the file.
class Reader {
 public:
  // Reads and checks the header; the last also that the file is `owner`'s. Any parts are beside
  // `path`.
  static absl::StatusOr<Reader> Open(const Extent& file, const std::string& path);
  static absl::StatusOr<Reader> Open(const std::string& path);
  static absl::StatusOr<Reader> Open(const std::string& path, const Owner& owner);

  absl::Status CheckOwner(const Owner& owner) const;

  const Owner& owner() const { return owner_; }
  const heal::Snapshot& manifest() const { return manifest_; }

  // That the files are as long as the header says. After that no buffer is larger than they are.
  absl::Status CheckSize() const { return complete_; }

  // Checks all the rest, and changes nothing.
  absl::Status Verify(const OnProgress& on_progress) const;
  // Fills `targets`, which are shaped like manifest().Buffers().
  absl::Status Into(const std::vector<StateBuffer>& targets, const OnProgress& on_progress) const;
  // Fills host memory with the buffer of that index alone.
  absl::Status Read(size_t index, MutableBytes target) const;

 private:
  Reader() = default;

  absl::Status OpenBody(const Extent& rest, const std::string& path, int parts);
  absl::Status ReadChunk(const heal::Request& request, MutableBytes target) const;

  Extents body_;
  absl::Status complete_;
  Owner owner_;
  heal::Snapshot manifest_;
  std::vector<StateBuffer> buffers_;
  std::vector<uint64_t> offsets_ = {0};  // Of each of those in the body, and of its end.
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_FILE_H_
