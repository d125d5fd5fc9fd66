#include "base/random.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "absl/strings/escaping.h"

namespace stayline {

// Not std::random_device, which by default may need a descriptor, of which there may be none left.
std::string RandomBytes(size_t bytes) {
  std::string drawn(bytes, '\0');
  if (getentropy(drawn.data(), bytes) != 0) {
    throw std::system_error(errno, std::generic_category(), "getentropy");
  }
  return drawn;
}

uint64_t RandomNonce() {
  uint64_t nonce = 0;
  std::memcpy(&nonce, RandomBytes(sizeof(nonce)).data(), sizeof(nonce));
  return nonce;
}

std::string RandomHex(size_t bytes) { return absl::BytesToHexString(RandomBytes(bytes)); }

}  // namespace stayline
