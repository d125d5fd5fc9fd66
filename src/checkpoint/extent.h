// Where the bytes of one shard's checkpoint lie: a whole file on a disk, or a part of one in
// memory.

#ifndef STAYLINE_CHECKPOINT_EXTENT_H_
#define STAYLINE_CHECKPOINT_EXTENT_H_

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "base/fd.h"

namespace stayline::checkpoint {

// For any thread. Errors do not name the file.
struct Extent {
  static absl::StatusOr<Extent> OfFile(const std::string& path);

  // `at` counts from `offset`. What cannot be read in full is kCorrupt.
  absl::Status Read(uint64_t at, MutableBytes bytes) const;
  absl::Status Write(uint64_t at, Bytes bytes) const;
  // Has the kernel find memory for all of it, which can take far longer than a copy does.
  void Allocate(const std::stop_token& stop) const;
  Extent Slice(uint64_t at, uint64_t count) const { return {file, offset + at, count}; }

  std::shared_ptr<const Fd> file;
  uint64_t offset = 0;
  uint64_t size = 0;
};

// Several, laid end to end.
class Extents {
 public:
  void Append(Extent next);
  uint64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  absl::Status Read(uint64_t at, MutableBytes bytes) const;

 private:
  std::vector<Extent> extents_;
  std::vector<uint64_t> ends_;
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_EXTENT_H_
