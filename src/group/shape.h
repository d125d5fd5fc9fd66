// What each kind of operation requires of its buffers, for every backend and variant alike.

#ifndef STAYLINE_GROUP_SHAPE_H_
#define STAYLINE_GROUP_SHAPE_H_

#include <vector>

#include "absl/status/status.h"

#include "stayline/operation.h"

namespace stayline {

// kBadArgument or kUnsupported unless `rank` of a group of `size` can run `operation`.
absl::Status Validate(const Operation& operation, Rank rank, int size);

// Rank `rank`'s part of `buffers`, which are one for each rank or a single one in equal parts.
Buffer PartOf(const std::vector<Buffer>& buffers, Rank rank, int size);

}  // namespace stayline

#endif  // STAYLINE_GROUP_SHAPE_H_
