// The hash behind ids, signatures and the checksums of healing and of checkpoints.

#ifndef STAYLINE_BASE_HASH_H_
#define STAYLINE_BASE_HASH_H_

#include <cstdint>

#include "base/bytes.h"

namespace stayline {

// XXH3: fast, the same on every machine, and no defence against an adversary.
uint64_t Hash(Bytes bytes, uint64_t seed = 0);

}  // namespace stayline

#endif  // STAYLINE_BASE_HASH_H_
