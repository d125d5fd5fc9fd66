// The collectives, written against a Mesh on which Begin has been called. Each returns when this
// rank's buffers are no longer needed.

#ifndef STAYLINE_BACKENDS_HOST_ALGORITHMS_H_
#define STAYLINE_BACKENDS_HOST_ALGORITHMS_H_

#include <algorithm>
#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "backends/host/mesh.h"
#include "group/shape.h"

namespace stayline::host {

// Calls the one for `operation`.
absl::Status RunAlgorithm(Mesh& mesh, const Operation& operation, const Operands& operands);

// In reductions.cc.
absl::Status AllReduce(Mesh& mesh, const Operands& operands);
absl::Status QuantizedAllReduce(Mesh& mesh, const Operands& operands);
absl::Status Reduce(Mesh& mesh, const Operands& operands, Rank root);
absl::Status ReduceScatter(Mesh& mesh, const Operands& operands);

// In copies.cc.
absl::Status Broadcast(Mesh& mesh, const Operands& operands, Rank root);
absl::Status AllGather(Mesh& mesh, const Operands& operands);

// In exchanges.cc. ShareNumber returns every rank's; Exchange needs CheckCounts to have passed.
absl::StatusOr<absl::InlinedVector<uint64_t, 8>> ShareNumber(Mesh& mesh, uint64_t own);
absl::Status CheckCounts(Mesh& mesh, const Operation& exchange, const Operands& operands);
absl::Status Exchange(Mesh& mesh, const Operation& exchange, const Operands& operands);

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
