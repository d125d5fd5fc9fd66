#include "sampler/position.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "stayline/wire/state.pb.h"

namespace stayline {
namespace {

constexpr uint32_t kFormat = 1;

}  // namespace

IndexRange EvenPart(int64_t count, int64_t parts, int64_t index) {
  const auto begin = [&](int64_t part) {
    return (part * (count / parts)) + std::min(part, count % parts);
  };
  return {begin(index), begin(index + 1)};
}

int64_t Position::remaining() const {
  int64_t count = size_ - cursor_;
  for (const IndexRange& range : handed_back_) count += range.size();
  return count;
}

Position Position::Resized(int64_t size) const {
  Position start(size, seed_);
  start.epoch_ = epoch_;
  return start;
}

std::vector<IndexRange> Position::Peek(IndexRange items) const {
  std::vector<IndexRange> found;
  int64_t passed = 0;
  const auto visit = [&](IndexRange range) {
    const int64_t shift = range.begin - std::exchange(passed, passed + range.size());
    const IndexRange part = {std::max(range.begin, items.begin + shift),
                             std::min(range.end, items.end + shift)};
    if (part.size() > 0) found.push_back(part);
  };
  for (const IndexRange& range : handed_back_) visit(range);
  visit({cursor_, size_});
  return found;
}

void Position::Advance(int64_t count, std::vector<IndexRange> unused) {
  const int64_t waiting = remaining() - (size_ - cursor_);
  for (const IndexRange& range : Peek({count, waiting})) unused.push_back(range);
  handed_back_ = std::move(unused);
  cursor_ += std::max<int64_t>(count - waiting, 0);
  if (remaining() == 0) {
    ++epoch_;
    cursor_ = 0;
  }
}

std::string Position::Encode() const {
  wire::SamplerPosition out;
  out.set_format(kFormat);
  out.set_size(size_);
  out.set_seed(seed_);
  out.set_epoch(epoch_);
  out.set_cursor(cursor_);
  for (const IndexRange& range : handed_back_) {
    wire::SamplerPosition::Range* added = out.add_handed_back();
    added->set_begin(range.begin);
    added->set_end(range.end);
  }
  out.mutable_skipped()->Add(skipped_.begin(), skipped_.end());
  return out.SerializeAsString();
}

absl::StatusOr<Position> Position::Decode(const std::string& bytes) {
  absl::Status foreign = Error(kBadArgument, "these bytes are not a sampler's position");
  wire::SamplerPosition in;
  if (!in.ParseFromString(bytes) || in.format() == 0) return foreign;
  if (in.format() != kFormat) {
    return Error(kUnsupported, "the sampler's position has format ", in.format(),
                 ", and this build reads format ", kFormat, "; upgrade Stayline");
  }
  Position position(in.size(), in.seed());
  position.epoch_ = in.epoch();
  position.cursor_ = in.cursor();
  position.skipped_ = {in.skipped().begin(), in.skipped().end()};
  int64_t end = 0;
  for (const wire::SamplerPosition::Range& range : in.handed_back()) {
    if (range.begin() < end || range.end() <= range.begin()) return foreign;
    end = range.end();
    position.handed_back_.push_back({range.begin(), range.end()});
  }
  if (in.epoch() < 0 || in.cursor() < end || in.cursor() > in.size() || position.remaining() == 0) {
    return foreign;
  }
  return position;
}

}  // namespace stayline
