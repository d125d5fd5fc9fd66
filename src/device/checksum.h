// Checksums of buffers, computed where the bytes lie, and the same on the host as on a GPU. A
// change within one 8-byte word always shows. They are no defence against an adversary, and are not
// stored.

#ifndef STAYLINE_DEVICE_CHECKSUM_H_
#define STAYLINE_DEVICE_CHECKSUM_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

#include "stayline/buffer.h"

namespace stayline {

// One for each buffer. Those on a GPU must be ready: their streams are not waited for.
absl::StatusOr<std::vector<uint64_t>> Checksums(std::span<const Buffer> buffers);

absl::StatusOr<uint64_t> Checksum(const Buffer& buffer);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_CHECKSUM_H_
