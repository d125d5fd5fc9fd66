// The quantised all-reduce, for both backends.
//
// It goes in rounds, as long as the scratch memory allows. All ranks pack a round's elements, and
// each owns a run of its blocks. The owner gets those from every contributor, merges them in rank
// order, and sends the result to all, which unpack it. So an element is rounded twice however many
// ranks there are, and a rank sends 2 (n - 1) / n of the packed size. The owner's own input and
// result go through the packed form too, so no bit depends on where a round or a run ends.

#ifndef STAYLINE_GROUP_QUANTIZED_H_
#define STAYLINE_GROUP_QUANTIZED_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"

#include "base/bytes.h"
#include "device/kernels.h"
#include "group/descriptor.h"
#include "group/shape.h"

namespace stayline {

// Computes and communicates where the buffers are. Calls take effect in their order.
class Medium {
 public:
  // What goes to one rank, and what comes from it. This rank's own is a copy.
  struct Exchange {
    Bytes sent;
    MutableBytes received;
  };

  virtual absl::Status Run(const QuantizeKernel& kernel) = 0;
  virtual absl::Status Swap(std::span<const Exchange> exchanges) = 0;  // One for each rank.

 protected:
  ~Medium() = default;
};

// As much as one round of all `count` elements needs, but about `limit` at most.
size_t QuantizedScratchBytes(size_t count, size_t ranks, size_t limit);

// `scratch` has the same size on all ranks, and room for two blocks for each.
absl::Status ReduceQuantized(Medium& medium, Rank rank, std::span<const Descriptor> descriptors,
                             const Operands& operands, MutableBytes scratch);

}  // namespace stayline

#endif  // STAYLINE_GROUP_QUANTIZED_H_
