// Outlasts a group's communicators, so that all of them use the same GPU.

#ifndef STAYLINE_GROUP_DEVICE_CLAIM_H_
#define STAYLINE_GROUP_DEVICE_CLAIM_H_

#include <atomic>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "device/gpu.h"

namespace stayline {

// The one GPU that a group drives, for all its life. Thread-safe.
class DeviceClaim {
 public:
  // Takes the GPU that BackendOptions::device_ids names, if any.
  absl::Status Name(const std::vector<int>& device_ids);

  // Takes GPU `index` if none is taken yet; kBadArgument if another is. With `memory`, only if that
  // really is on it.
  absl::StatusOr<Gpu*> Take(int index, const void* memory = nullptr);

  // Null until one is taken.
  Gpu* gpu() const { return gpu_; }

 private:
  std::atomic<Gpu*> gpu_ = nullptr;
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_DEVICE_CLAIM_H_
