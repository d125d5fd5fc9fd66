// Putting a shard's checkpoint on the disk, where no reader looks yet: as one file, or as a file
// and parts that several members write. Each function blocks for as long as the disk does.

#ifndef STAYLINE_CHECKPOINT_DRAFT_H_
#define STAYLINE_CHECKPOINT_DRAFT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "checkpoint/extent.h"
#include "checkpoint/folder.h"

namespace stayline::checkpoint {

// Is called whenever the disk has moved. An error ends the writing.
using Proceed = std::function<absl::Status()>;

// A new and empty file.
absl::StatusOr<Extent> CreateDraft(const std::string& path);

// Fills `draft` with the `size` bytes that `next` gives a piece at a time, and syncs it.
absl::Status FillDraft(const Extent& draft, uint64_t size,
                       absl::FunctionRef<absl::Status(std::vector<std::byte>&)> next,
                       const Proceed& proceed);

// One member's copy of a state that the members have found to be the same on all. A part has the
// same bytes whoever writes it, so no two of them need to agree on anything else.
class DividedDraft {
 public:
  // `copy` has format 1.
  static absl::StatusOr<DividedDraft> Of(Folder folder, const Extent& copy, int parts,
                                         Proceed proceed);

  // For the leader. It fills `draft` and writes part 0. Then it waits for each other part while
  // that grows, and else writes it too: the member may have died, or have another folder.
  absl::Status Lead(const Extent& draft) const;
  // For another member. It does nothing unless the leader's draft is in its folder.
  absl::Status Help(int part) const;

 private:
  DividedDraft(Folder folder, Proceed proceed)
      : folder_(std::move(folder)), proceed_(std::move(proceed)) {}

  absl::Status Fill(const Extent& draft, const std::string& start, const Extents& rest) const;
  absl::Status WritePart(int part) const;
  // Returns whether another member has published it.
  absl::StatusOr<bool> AwaitPart(int part, absl::Time begins_by) const;

  struct Part {
    std::string path;
    Extents bytes = {};
  };

  Folder folder_;
  Proceed proceed_;
  std::string path_;
  std::string header_;
  Extents copied_;
  std::vector<Part> parts_;
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_DRAFT_H_
