// The parsed form of a handle, for Call and Listener.

#ifndef STAYLINE_NET_CONTACT_H_
#define STAYLINE_NET_CONTACT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

#include "net/address.h"
#include "stayline/backend_options.h"

namespace stayline::net {

// What a handle says: see handle.proto.
struct Contact {
  std::string secret;
  HostPort tcp;
  std::string local_name;
  BackendKind backend = BackendKind::kHost;
  bool encrypts = false;

  // Errors do not quote the handle.
  static absl::StatusOr<Contact> FromHandle(const std::string& handle);
  std::string ToHandle() const;

  // kRanksDisagree unless it encrypts just if this process does, which is `ours`.
  absl::Status CheckEncrypts(bool ours) const;
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_CONTACT_H_
