#include "lighthouse/lighthouse.h"

#include <algorithm>
#include <utility>

#include "base/environment.h"
#include "base/status.h"
#include "lighthouse/dashboard/dashboard.h"
#include "lighthouse/torchft/adapter.h"

namespace stayline::lighthouse {
namespace {

// Unless `allowed`, an address other than loopback is refused with `otherwise`.
absl::StatusOr<net::HostPort> ParseBind(const std::string& text, bool allowed,
                                        absl::string_view otherwise) {
  ASSIGN_OR_RETURN(net::HostPort address, net::HostPort::Parse(text));
  // gRPC listens on all addresses of a name.
  ASSIGN_OR_RETURN(const auto all, net::SocketAddress::ResolveAll(address));
  if (allowed || std::ranges::all_of(all, &net::SocketAddress::is_loopback)) return address;
  return Error(kBadArgument, "anyone who can reach ", address.ToString(), " could ", otherwise);
}

absl::StatusOr<Server::Options> Plan(const Options& options) {
  Server::Options plan = {.settings = options.settings};
  ASSIGN_OR_RETURN(plan.token, net::Token::FromEnvironment());
  ASSIGN_OR_RETURN(
      plan.tls, net::Tls::Read({"--tls_client_ca", options.tls_client_ca},
                               {"--tls_cert", options.tls_cert}, {"--tls_key", options.tls_key}));
  if (plan.tls.cert.empty() && !plan.tls.ca.empty()) {
    return Error(kBadArgument, "--tls_client_ca needs --tls_cert and --tls_key");
  }
  ASSIGN_OR_RETURN(plan.bind,
                   ParseBind(options.bind, options.insecure || !plan.token.empty(),
                             absl::StrCat("join a job and read its state; set ", kTokenVariable,
                                          ", or on a network that you trust, add --insecure")));
  if (!options.torchft.has_value()) return plan;

  if (!plan.tls.cert.empty()) return Error(kBadArgument, "torchft's replicas cannot use TLS");
  RETURN_IF_ERROR(ParseBind(options.bind, options.insecure,
                            "join torchft's job, whose replicas send no token; on a network that "
                            "you trust, add --insecure")
                      .status());
  plan.settings.reserved_job = torchft::kJob;
  Settings theirs = plan.settings;
  theirs.heartbeat_timeout = *options.torchft;
  plan.adapter = torchft::MakeAdapter(theirs);
  return plan;
}

}  // namespace

absl::StatusOr<Lighthouse> Lighthouse::Start(const Options& options) {
  ASSIGN_OR_RETURN(const Server::Options plan, Plan(options));
  std::optional<net::HostPort> http_bind;
  if (!options.http_bind.empty()) {
    ASSIGN_OR_RETURN(http_bind,
                     ParseBind(options.http_bind, options.insecure || !plan.token.empty(),
                               absl::StrCat("watch all jobs; set ", kTokenVariable)));
  }
  Lighthouse lighthouse;
  ASSIGN_OR_RETURN(lighthouse.server_, Server::Start(plan));
  if (http_bind.has_value()) {
    ASSIGN_OR_RETURN(const HostNames names, HostNames::Create(*http_bind, options.http_hosts));
    absl::StatusOr<std::unique_ptr<HttpServer>> started = HttpServer::Start(
        *http_bind, plan.tls, MakeDashboard(*lighthouse.server_, plan.token, names));
    RETURN_IF_ERROR(Annotate(started.status(), "--http_bind ", http_bind->ToString()));
    lighthouse.dashboard_ = *std::move(started);
  }
  return lighthouse;
}

}  // namespace stayline::lighthouse
