// What a heal has received so far. It outlasts a quorum, so that the next heal of the same version
// need not move those bytes again. It is only a record of where to look: a program's hooks may
// replace or clear the buffers in between, so Pull compares what is kept with a source's.

#ifndef STAYLINE_HEAL_PROGRESS_H_
#define STAYLINE_HEAL_PROGRESS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

#include "heal/snapshot.h"
#include "heal/transfer.h"

namespace stayline::heal {

// For the training thread, except that several threads may each call Mark on chunks of their own.
class Progress {
 public:
  // Forgets all, unless `manifest` has the version and the buffers of the one before.
  void Begin(const Snapshot& manifest);
  // Forgets all, and frees the copy.
  void Clear() { *this = {}; }

  // `range` consists of whole chunks. Those of buffers that are only copied never count.
  void Mark(const Request& range, bool received);
  bool Has(const Request& chunk) const;
  uint64_t bytes() const;

  // Buffers like the manifest's, in a second copy on the host. The first call allocates that, and
  // forgets the chunks that have gone elsewhere.
  absl::StatusOr<std::vector<StateBuffer>> CopyBuffers();
  bool has_copy() const { return copy_ != nullptr; }

 private:
  Version version_;
  std::vector<StateBuffer> shapes_;
  std::vector<std::vector<uint8_t>> received_;  // By buffer and chunk.
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_PROGRESS_H_
