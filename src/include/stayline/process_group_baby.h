// The ProcessGroup to give a Manager where a backend cannot be trusted to abort. Thread-safe.

#ifndef STAYLINE_INCLUDE_STAYLINE_PROCESS_GROUP_BABY_H_
#define STAYLINE_INCLUDE_STAYLINE_PROCESS_GROUP_BABY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include "absl/status/statusor.h"

#include "stayline/backend_options.h"
#include "stayline/process_group.h"

namespace stayline {

struct BabyOptions {
  // The helper program, from the same build as the library. Default: $STAYLINE_BABY, else the
  // stayline-baby beside this program, else the one installed with the library, else the build's.
  std::string program = {};
  // Keeps the next child started, so that Configure need not wait for it. With NCCL that costs a
  // second CUDA context.
  bool spare = true;
};

// A group that runs its backend in a child process, a new one for each Configure. So it survives a
// backend that crashes or hangs for good: Abort, and any failure, kills the child. A child that
// dies fails the group with kPeerLost, and one that freezes with kDeadline. No child outlives this
// process. Its peers may be Baby groups or Wrappers, with the same backend.
//
// Any buffer will do. Those of an operation are staged through a window of bounded size, unless all
// of them lie in memory from Allocate.
class ProcessGroupBaby : public ProcessGroup {
 public:
  // As ProcessGroupWrapper::Create. It also fails if the helper program cannot be started.
  static absl::StatusOr<std::shared_ptr<ProcessGroupBaby>> Create(
      const BackendOptions& backend = {}, const BabyOptions& options = {});

  // Memory that the child uses in place, on the host or on the group's GPU. It is aligned to 256
  // bytes and not initialised, and stays valid across Configure and after the group is gone. Each
  // call maps pages of its own, so allocate large blocks and keep them.
  virtual absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, Device device) = 0;

  template <typename T>
  absl::StatusOr<std::shared_ptr<T[]>> Allocate(size_t count, Device device = {}) {
    static_assert(std::is_trivially_copyable_v<T>, "only plain values can be sent");
    const size_t bytes = count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T);
    const absl::StatusOr<std::shared_ptr<void>> memory = AllocateBytes(bytes, device);
    if (!memory.ok()) return memory.status();
    return std::static_pointer_cast<T[]>(*memory);
  }

  // The process that the last successful Configure started, or 0. It may have ended since.
  virtual int child_pid() const = 0;
};

}  // namespace stayline

#endif  // STAYLINE_INCLUDE_STAYLINE_PROCESS_GROUP_BABY_H_
