#include "base/hash.h"

#include <xxhash.h>

namespace stayline {

uint64_t Hash(Bytes bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace stayline
