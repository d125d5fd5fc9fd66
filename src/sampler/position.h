// Where a job stands in its data, and how a step moves that. Positions count along the epoch's
// order, whatever samples lie there.

#ifndef STAYLINE_SAMPLER_POSITION_H_
#define STAYLINE_SAMPLER_POSITION_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "stayline/sampler.h"

namespace stayline {

// Part `index` of `count` items in `parts` parts, the larger ones first.
IndexRange EvenPart(int64_t count, int64_t parts, int64_t index);

class Position {
 public:
  Position(int64_t size, uint64_t seed) : size_(size), seed_(seed) {}

  int64_t size() const { return size_; }
  uint64_t seed() const { return seed_; }
  int64_t epoch() const { return epoch_; }

  // The indices, not the positions, of the bad samples that every epoch leaves out.
  const std::set<int64_t>& skipped() const { return skipped_; }
  void Skip(int64_t index) { skipped_.insert(index); }

  // Positions of this epoch that have yet to be used. Never 0.
  int64_t remaining() const;
  // The start of this epoch, among `size` samples.
  Position Resized(int64_t size) const;

  // Items `items` of those that remain, which begin with what was handed back.
  std::vector<IndexRange> Peek(IndexRange items) const;

  // Uses up the next `count` items, except for those at the positions `unused`, which are among
  // them and in rising order. The epoch ends when nothing remains.
  void Advance(int64_t count, std::vector<IndexRange> unused);

  std::string Encode() const;
  static absl::StatusOr<Position> Decode(const std::string& bytes);

  friend bool operator==(const Position&, const Position&) = default;

 private:
  int64_t size_;
  uint64_t seed_;
  int64_t epoch_ = 0;
  int64_t cursor_ = 0;
  std::vector<IndexRange> handed_back_;
  std::set<int64_t> skipped_;
};

}  // namespace stayline

#endif  // STAYLINE_SAMPLER_POSITION_H_
