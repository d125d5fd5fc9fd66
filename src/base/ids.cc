#include "stayline/ids.h"

#include "absl/strings/str_cat.h"

namespace stayline {

std::string ToString(QuorumId id) {
  return absl::StrCat(id.counter, "-", absl::Hex(id.nonce, absl::kZeroPad16));
}

}  // namespace stayline
