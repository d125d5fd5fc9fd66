// Looks for NaN and infinities in buffers, wherever they lie.

#ifndef STAYLINE_DEVICE_FINITE_H_
#define STAYLINE_DEVICE_FINITE_H_

#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "stayline/buffer.h"

namespace stayline {

// For host memory. Whatever is not a float is finite.
bool IsFinite(const Buffer& buffer);

// For buffers on one GPU. The search goes on their streams, and this waits for it.
absl::StatusOr<bool> AreFiniteOnGpu(std::span<const Buffer> buffers, absl::Duration timeout);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_FINITE_H_
