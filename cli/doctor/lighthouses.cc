// The check of the lighthouses that are named, and of the token. It contacts nothing else.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "cli/doctor/checks.h"
#include "cli/survey.h"

#include "base/status.h"
#include "base/wire_version.h"
#include "client/channel.h"
#include "client/endpoints.h"
#include "client/requests.h"
#include "net/credentials.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::cli::doctor {
namespace {

// Whether it would admit a replica of this release. A lighthouse looks at a hello's version first,
// and this one names no job, so it is refused either way and joins nothing.
absl::Status CheckRelease(const client::Endpoint& lighthouse) {
  grpc::ClientContext call;
  call.set_deadline(absl::ToChronoTime(absl::Now() + kLighthousePatience));
  const auto stub = wire::Lighthouse::NewStub(client::Dial(lighthouse));
  const auto session = stub->Session(&call);
  wire::Upward hello;
  hello.mutable_hello()->set_protocol_version(kWireVersion);
  wire::Downward answer;
  if (!session->Write(hello) || !session->Read(&answer)) {
    return client::Translate(session->Finish(), lighthouse);
  }
  call.TryCancel();
  if (answer.refused().code() != static_cast<int>(kUnsupported)) return absl::OkStatus();
  return Error(kUnsupported, lighthouse.address.ToString(),
               " is of another release, and says: ", answer.refused().reason());
}

const char* FixFor(const absl::Status& error) {
  if (error.code() == kUnsupported) return "Install the same release here and on its machine.";
  if (absl::StrContains(error.message(), "STAYLINE_") ||
      absl::StrContains(error.message(), "--tls")) {
    return "It needs the same STAYLINE_TOKEN as its replicas, and they need the STAYLINE_TLS_* "
           "that go with its --tls flags.";
  }
  return "Check the address, that `stayline-lighthouse --bind 0.0.0.0:PORT` runs there, and that "
         "no firewall blocks the port.";
}

void CheckToken(const Findings& findings) {
  const absl::StatusOr<net::Token> token = net::Token::FromEnvironment();
  if (!token.ok() || !token->is_short()) return;  // The check of the variables reports a bad one.
  findings.Warning("it is so short that whoever can reach the lighthouse could guess it",
                   "Make one with `openssl rand -hex 32`, and give it to all machines.");
}

}  // namespace

void CheckLighthouses(const Flags& flags, const Findings& findings) {
  CheckToken(findings.On("token"));
  if (net::SplitAddresses(flags.lighthouse).empty()) {
    return findings.Note("none is named, so `stayline run` starts its own");
  }
  const auto lighthouses = client::ParseEndpoints(flags.lighthouse);
  if (!lighthouses.ok()) {
    return findings.Problem(lighthouses.status().message(),
                            "Correct --lighthouse or STAYLINE_LIGHTHOUSE, which take host:port, or "
                            "the variable that is named here.");
  }
  const auto replies = client::FetchStatus(*lighthouses, kLighthousePatience);
  const bool any_answers =
      std::ranges::any_of(replies, [](const auto& reply) { return reply.ok(); });
  for (size_t i = 0; i < replies.size(); ++i) {
    const client::Endpoint& lighthouse = (*lighthouses)[i];
    const absl::Status status = replies[i].ok() ? CheckRelease(lighthouse) : replies[i].status();
    if (status.ok()) {
      findings.Ok(absl::StrCat(lighthouse.address.ToString(), " answers",
                               lighthouse.known_by_token    ? ", and has the same token"
                               : lighthouse.tls.has_value() ? " over TLS"
                                                            : ", and has no token"));
    } else if (any_answers && !replies[i].ok()) {
      findings.Warning(status.message(), FixFor(status));  // A job runs without a standby.
    } else {
      findings.Problem(status.message(), FixFor(status));
    }
  }
}

}  // namespace stayline::cli::doctor
