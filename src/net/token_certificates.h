// Turns the token into certificates, so that the lighthouse and its callers can prove it to each
// other with ordinary TLS, and never send it.
//
// The token gives three P-256 keys: an authority's, the lighthouse's and the callers'. Whoever has
// the token makes the same keys, and signs what it needs itself. A caller proves the token by
// showing a certificate from that authority for the key with which it signs the handshake. That is
// of no use to whoever sees it, as they do not have the key.

#ifndef STAYLINE_NET_TOKEN_CERTIFICATES_H_
#define STAYLINE_NET_TOKEN_CERTIFICATES_H_

#include "absl/status/statusor.h"

#include "net/credentials.h"

namespace stayline::net {

// The name in the lighthouse's certificate, whatever its address.
inline constexpr const char* kLighthouseCertificateName = "lighthouse.stayline.invalid";

// In each, `ca` is the authority's certificate. The token must not be empty.
absl::StatusOr<Tls> LighthouseCertificates(const Token& token);
// If `own` has a certificate, that and its key are kept, and the authority's for the same key
// follows it in the chain.
absl::StatusOr<Tls> CallerCertificates(const Token& token, const Tls& own);

}  // namespace stayline::net

#endif  // STAYLINE_NET_TOKEN_CERTIFICATES_H_
