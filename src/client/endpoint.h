// The address and the certificates that every call to a lighthouse needs.

#ifndef STAYLINE_CLIENT_ENDPOINT_H_
#define STAYLINE_CLIENT_ENDPOINT_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

#include "net/address.h"
#include "net/credentials.h"

namespace stayline::client {

// Where a lighthouse is, and how to talk to it.
struct Endpoint {
  // `address` is as the user typed it, and the rest comes from the environment. TLS is used if
  // there is a token, if the address begins with https://, or if any certificate is named.
  static absl::StatusOr<Endpoint> Of(absl::string_view address);

  net::HostPort address;
  std::optional<net::Tls> tls;  // With a token, its certificate proves that.
  // Whether the lighthouse is known by the token, and not by a certificate for its address.
  bool known_by_token = false;
};

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_ENDPOINT_H_
