// The first round trip on every connection between peers. The caller sends a Greeting and the
// listener answers with a Proof. Both show knowledge of the listener's secret without revealing it,
// so neither strangers nor a new owner of a dead peer's port get any further.

#ifndef STAYLINE_NET_HANDSHAKE_H_
#define STAYLINE_NET_HANDSHAKE_H_

#include <array>
#include <cstdint>
#include <string>

namespace stayline::net {

using Proof = std::array<uint8_t, 32>;  // HMAC-SHA256.

// What a connection is for.
struct Purpose {
  uint64_t session = 0;  // A hash of the group's or the quorum's id.
  uint64_t roster = 0;   // A hash of the members, as the caller sees them.
  int64_t caller = 0;    // The caller's rank.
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
