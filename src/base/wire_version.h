// The one version of all that Stayline's processes say to each other: to the lighthouse, to peers
// and to a Baby group's child. It rises with each release that changes any of it. Nothing speaks an
// older one, so the first message on each connection carries it, and any other is rejected.

#ifndef STAYLINE_BASE_WIRE_VERSION_H_
#define STAYLINE_BASE_WIRE_VERSION_H_

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

#include "base/status.h"

namespace stayline {

inline constexpr uint32_t kWireVersion = 3;

// kUnsupported, naming both, unless `version`, which is that of `who`, is this build's. A message
// that has none is of version 1.
inline absl::Status CheckWireVersion(absl::string_view who, uint32_t version) {
  if (version == kWireVersion) return absl::OkStatus();
  return Error(kUnsupported, who, " speaks version ", std::max(version, 1U),
               " of the protocol, not ", kWireVersion,
               "; run one release of Stayline in all processes of a job");
}

}  // namespace stayline

#endif  // STAYLINE_BASE_WIRE_VERSION_H_
