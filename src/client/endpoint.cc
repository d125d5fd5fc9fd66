#include "client/endpoint.h"

#include <utility>

#include "absl/strings/match.h"

#include "base/environment.h"
#include "base/status.h"
#include "net/token_certificates.h"

namespace stayline::client {

absl::StatusOr<Endpoint> Endpoint::Of(absl::string_view address) {
  const absl::StatusOr<net::HostPort> parsed = net::HostPort::Parse(address);
  RETURN_IF_ERROR(Annotate(parsed.status(), "the lighthouse's address"));
  Endpoint endpoint = {.address = *parsed};
  ASSIGN_OR_RETURN(const net::Token token, net::Token::FromEnvironment());
  const auto from = [](const char* name) { return net::Tls::Source{name, Environment(name)}; };
  ASSIGN_OR_RETURN(net::Tls tls, net::Tls::Read(from(kTlsCaVariable), from(kTlsCertVariable),
                                                from(kTlsKeyVariable)));
  if (!tls.ca.empty() || !tls.cert.empty() ||
      absl::StartsWithIgnoreCase(absl::StripAsciiWhitespace(address), "https://")) {
    endpoint.tls = std::move(tls);
  }
  if (token.empty()) return endpoint;

  endpoint.known_by_token = !endpoint.tls.has_value();
  const net::Tls own = endpoint.tls.value_or(net::Tls());
  ASSIGN_OR_RETURN(endpoint.tls, net::CallerCertificates(token, own));
  if (!endpoint.known_by_token) endpoint.tls->ca = own.ca;
  return endpoint;
}

}  // namespace stayline::client
