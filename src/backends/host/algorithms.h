// The collectives, written against a Context on which Begin has been called. Each returns when this
// rank's buffers are no longer needed. algorithms.cc says which is used when.

#ifndef STAYLINE_BACKENDS_HOST_ALGORITHMS_H_
#define STAYLINE_BACKENDS_HOST_ALGORITHMS_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "backends/host/context.h"
#include "device/reduce.h"
#include "group/shape.h"

namespace stayline::host {

// Calls the one for `operation`. For an exchange, `total_bytes` is the result of CheckCounts.
absl::Status RunAlgorithm(Context& context, const Operation& operation, const Operands& operands,
                          uint64_t total_bytes = 0);

// Between all pairs of ranks: in reductions.cc, copies.cc and exchanges.cc.
absl::Status AllReduce(Context& context, const Operands& operands);
absl::Status QuantizedAllReduce(Context& context, const Operands& operands);
absl::Status Reduce(Context& context, const Operands& operands, Rank root);
absl::Status ReduceScatter(Context& context, const Operands& operands);
absl::Status Broadcast(Context& context, const Operands& operands, Rank root);
absl::Status AllGather(Context& context, const Operands& operands);
absl::Status Exchange(Context& context, const Operation& exchange, const Operands& operands);
// Comes before an exchange of any kind. Returns how many bytes all ranks send.
absl::StatusOr<uint64_t> CheckCounts(Context& context, const Operation& exchange,
                                     const Operands& operands);

// In through_root.cc, for any collective but a barrier or a quantised one.
absl::Status RunThroughRoot(Context& context, const Operation& operation, const Operands& operands);
// In butterfly.cc, for those that are no exchange either.
absl::Status RunButterfly(Context& context, const Operation& operation, const Operands& operands);

// A rank's part in a reduction, which is at `data`.
inline Addend AddendOf(const Descriptor& descriptor, const std::byte* data) {
  return {data, descriptor.weight, std::bit_cast<double>(descriptor.scale_bits)};
}

inline size_t TotalBytes(std::span<const Buffer> buffers) {
  size_t total = 0;
  for (const Buffer& buffer : buffers) total += buffer.bytes();
  return total;
}

// Cuts a buffer into rounds, and each round into a chunk for each of some owners.
class Rounds {
 public:
  Rounds(const Buffer& shape, size_t chunk_bytes, size_t owners)
      : total_(shape.count),
        owners_(owners),
        round_(std::max<size_t>(chunk_bytes / shape.element_size(), 1) * owners) {}

  size_t size() const { return (total_ + round_ - 1) / round_; }

  Buffer Chunk(const Buffer& buffer, size_t round, size_t owner = 0) const {
    const size_t start = round * round_;
    const size_t count = std::min(round_, total_ - start);
    const size_t begin = count * owner / owners_;
    return buffer.Slice(start + begin, (count * (owner + 1) / owners_) - begin);
  }

 private:
  size_t total_;
  size_t owners_;
  size_t round_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_ALGORITHMS_H_
