// Takes the place of this folder in a build without the CUDA Toolkit.

#include "base/status.h"
#include "device/gpu.h"

namespace stayline {

absl::Status Gpu::CheckDriver() {
  return Error(kUnsupported, "no GPU can be used: Stayline was built without the CUDA Toolkit; ",
               "install the manylinux wheel, or build it where nvcc is on the PATH");
}

absl::StatusOr<int> Gpu::Count() { return CheckDriver(); }

std::vector<Gpu*> Gpu::Opened() { return {}; }

absl::StatusOr<Gpu*> Gpu::Open(int /*index*/) { return CheckDriver(); }

}  // namespace stayline
