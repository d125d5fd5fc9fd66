// How the backends tell the Manager's GpuWatch that a GPU may hang.

#ifndef STAYLINE_DEVICE_HANG_H_
#define STAYLINE_DEVICE_HANG_H_

#include <optional>

#include "absl/status/status.h"

#include "device/readiness.h"

namespace stayline {

// Announced to the process, through a Subscription, by whoever gives up waiting for a GPU. What is
// stuck there can block any later call that synchronises, so only a new process is a cure.
struct GpuHang {
  absl::Status error;
  // If set, it is only a suspicion: the GPU is well if this is reached in good time.
  std::optional<Readiness> unless = {};
};

}  // namespace stayline

#endif  // STAYLINE_DEVICE_HANG_H_
