// An operation whose buffers come by stager may be larger than the window. It is then cut into
// slices, which run one after another as if each were an operation. Slice k has the k-th stretch of
// every buffer. The peers of such a rank have to cut the same way, so the sizes are part of the
// wire format.

#ifndef STAYLINE_GROUP_SLICES_H_
#define STAYLINE_GROUP_SLICES_H_

#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

#include "group/descriptor.h"
#include "group/task.h"

namespace stayline {

// The most that the inputs of a slice take up, and likewise its outputs; and room for both.
size_t SliceBytes(OpKind kind, bool over_nccl);
size_t WindowBytes(OpKind kind, bool over_nccl);

// Operands as they lie in a window, and the copies that take them there and back.
struct StagedOperands {
  StagedOperands(const Operands& far, std::byte* window);

  Operands near;
  std::vector<CopyOp> fetches;
  std::vector<CopyOp> deliveries;
  size_t bytes = 0;  // Of the window.
};

class Slices {
 public:
  // `task` outlives this.
  Slices(const Task& task, int ranks, bool over_nccl);

  // Whether this rank's part has more than one slice. In an exchange that may differ between ranks,
  // and then cutting changes nothing for those where it is false.
  bool several() const { return longest_ > stretch_; }
  // Whether this rank has to cut: for its stager, or because NCCL needs a copy of its inputs.
  bool needed() const { return needed_; }

  // Whether to cut, given all ranks' descriptors.
  bool Wanted(std::span<const Descriptor> descriptors) const;

  // Calls `run` with each slice if `cut`, else with the whole. With a stager it gets them in the
  // window, and must be done with them when it returns.
  absl::Status Run(bool cut, absl::Time deadline,
                   absl::FunctionRef<absl::Status(const Operands&)> run) const;

 private:
  using Runner = absl::FunctionRef<absl::Status(const Operands&)>;

  absl::Status RunStaged(bool cut, absl::Time deadline, Runner run) const;
  Operands From(size_t offset) const;

  const Task& task_;
  size_t stretch_;      // The bytes of each buffer in a slice.
  size_t longest_ = 0;  // The bytes of the longest buffer.
  bool needed_;
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_SLICES_H_
