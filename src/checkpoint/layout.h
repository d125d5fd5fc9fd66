// Where a shard's buffers lie in its checkpoint. In format 1 all follow the header. In format 2
// only the copied ones do. The replicated ones, which any member could write, are laid end to end
// and cut into parts of equal length, each a file.

#ifndef STAYLINE_CHECKPOINT_LAYOUT_H_
#define STAYLINE_CHECKPOINT_LAYOUT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stayline/state.h"

namespace stayline::checkpoint {

inline constexpr int kMostParts = 16;

// Of that many bytes of a buffer, from its start, with the headers of their chunks.
uint64_t StoredSize(uint64_t bytes);

// The number of parts for so many writers. 0 if the state is too small to be worth dividing.
int PartsFor(const std::vector<StateBuffer>& buffers, int writers);

// Some bytes of format 1, and the file that has them.
struct Segment {
  std::optional<int> part;  // Else the file with the header.
  uint64_t size = 0;
};

// All that follows the header in format 1, in its order, which is also the order in each file.
std::vector<Segment> SegmentsOf(const std::vector<StateBuffer>& buffers, int parts);

// What a part's name has after that of the file with the header. It is the same only on members
// whose buffers have the same order.
std::string PartSuffix(const std::vector<StateBuffer>& buffers, int part, int parts);
inline constexpr const char* kPart = ".part-";

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_LAYOUT_H_
