// Decides how the child gets at an operation's buffers, and words the command.

#ifndef STAYLINE_WRAPPERS_BABY_PACKER_H_
#define STAYLINE_WRAPPERS_BABY_PACKER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "device/bounce_buffer.h"
#include "group/task.h"
#include "stayline/backend_options.h"
#include "stayline/wire/baby.pb.h"
#include "wrappers/baby/arena.h"

namespace stayline::baby {

struct Window {
  int number = 0;
  std::shared_ptr<const Region> region;
  Gpu::Memory pinning;
  BounceBuffer bounce;
};

// An operation's buffers, as the child is to see them.
struct PackedOperands {
  std::vector<std::shared_ptr<const Region>> regions;  // Those that the command names.
  const Window* window = nullptr;                      // If they are staged.
  std::vector<CopyOp> deliveries;                      // To make once the child is done.
};

// For one thread at a time. It outlives its packed operands.
class Packer {
 public:
  Packer(Arena& arena, BackendKind backend) : arena_(arena), backend_(backend) {}

  // Whether the child is to see the task's buffers on the GPU. Under the host backend it never
  // does, and so needs no CUDA context.
  bool ForNccl(const Task& task) const {
    return task.gpu != nullptr && backend_ == BackendKind::kNccl;
  }

  // Fills in `run`, all but the timeout. `first_in_line` says that the task is a collective, and
  // that all before it have ended.
  absl::StatusOr<PackedOperands> Pack(const Task& task, bool first_in_line, wire::baby::Run& run);

 private:
  absl::StatusOr<const Window*> WindowFor(const Task& task);

  Arena& arena_;
  const BackendKind backend_;
  std::map<int, Window> windows_;  // By number. Each is set up when it is first used.
};

// Makes the copies that the child asks for. kCorrupt unless they keep to the task's buffers and the
// window: a backend that has gone wrong must not reach the rest of this process.
absl::Status RunCopies(const wire::baby::CopyRequest& copy_request, const Operands& operands,
                       const PackedOperands& packed);

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_PACKER_H_
