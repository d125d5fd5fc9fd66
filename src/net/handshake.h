// The first round trip on every connection between peers. The caller sends a Greeting and the
// listener answers with a Proof. Both show knowledge of the listener's secret without revealing it,
// so neither strangers nor a new owner of a dead peer's port get any further. With encryption, a
// TCP connection has a TLS handshake before that, whose key takes both that secret and the token.

#ifndef STAYLINE_NET_HANDSHAKE_H_
#define STAYLINE_NET_HANDSHAKE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "net/credentials.h"
#include "stayline/backend_options.h"

namespace stayline::net {

// How a process makes calls, and takes them.
struct CallOptions {
  // Fills in the defaults from the environment.
  static absl::StatusOr<CallOptions> Of(const NetworkOptions& network);

  Transport transport = Transport::kAuto;
  std::optional<Key> key = {};  // From the token, if TCP connections are encrypted.
};

// The pre-shared key of TLS, for connections to the listener with `secret`.
Key TlsKeyFor(const Key& from_token, const std::string& secret);

using Proof = std::array<uint8_t, 32>;  // HMAC-SHA256.

// What a connection is for. The listener's owner says what the numbers mean.
struct Purpose {
  uint64_t session = 0;
  int64_t caller = 0;
};

struct Greeting {
  uint32_t magic = 0;
  uint32_t version = 0;
  Purpose purpose;
  uint64_t nonce = 0;
  Proof proof = {};  // Of all the fields above.
};

Greeting MakeGreeting(const Purpose& purpose, const std::string& secret);
bool IsGenuine(const Greeting& greeting, const std::string& secret);

Proof MakeAnswer(const Greeting& greeting, const std::string& secret);
bool SameProof(const Proof& a, const Proof& b);

}  // namespace stayline::net

#endif  // STAYLINE_NET_HANDSHAKE_H_
