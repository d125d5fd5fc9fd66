#include "client/endpoint.h"

#include <utility>

#include "absl/strings/match.h"

#include "base/environment.h"
#include "base/status.h"

namespace stayline::client {

absl::StatusOr<Endpoint> Endpoint::Of(absl::string_view address) {
  const absl::StatusOr<net::HostPort> parsed = net::HostPort::Parse(address);
  RETURN_IF_ERROR(Annotate(parsed.status(), "the lighthouse's address"));
  Endpoint endpoint = {.address = *parsed};
  ASSIGN_OR_RETURN(endpoint.token, net::Token::FromEnvironment());
  const auto from = [](const char* name) { return net::Tls::Source{name, Environment(name)}; };
  ASSIGN_OR_RETURN(net::Tls tls, net::Tls::Read(from(kTlsCaVariable), from(kTlsCertVariable),
                                                from(kTlsKeyVariable)));
  if (!tls.ca.empty() || !tls.cert.empty() ||
      absl::StartsWithIgnoreCase(absl::StripAsciiWhitespace(address), "https://")) {
    endpoint.tls = std::move(tls);
  }
  return endpoint;
}

}  // namespace stayline::client
