#include "base/random.h"

#include <random>

#include "absl/strings/escaping.h"

namespace stayline {

uint64_t RandomNonce() {
  std::random_device device("getentropy");
  return std::uniform_int_distribution<uint64_t>()(device);
}

std::string RandomBytes(size_t bytes) {
  std::string drawn(bytes, '\0');
  std::random_device device("getentropy");
  for (char& byte : drawn) byte = static_cast<char>(device());
  return drawn;
}

std::string RandomHex(size_t bytes) { return absl::BytesToHexString(RandomBytes(bytes)); }

}  // namespace stayline
