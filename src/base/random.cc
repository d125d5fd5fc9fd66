#include "base/random.h"

#include <random>

#include "absl/strings/str_cat.h"

namespace stayline {

uint64_t RandomNonce() {
  std::random_device device("getentropy");
  return std::uniform_int_distribution<uint64_t>()(device);
}

std::string RandomHex(size_t bytes) {
  std::string digits;
  while (digits.size() < 2 * bytes) {
    absl::StrAppend(&digits, absl::Hex(RandomNonce(), absl::kZeroPad16));
  }
  digits.resize(2 * bytes);
  return digits;
}

}  // namespace stayline
