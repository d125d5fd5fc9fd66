#include "client/channel.h"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "absl/strings/match.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

#include "base/environment.h"
#include "base/status.h"
#include "codec/grpc_log.h"
#include "net/token_certificates.h"
#include "protocol/messages.h"

namespace stayline::client {
namespace {

std::string CauseOf(const grpc::Status& status) {
  if (status.ok()) return "it closed the connection";
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) return "it does not answer";
  if (status.error_code() == grpc::UNIMPLEMENTED) {
    return "some other gRPC service answers there";
  }
  if (status.error_code() == grpc::UNAUTHENTICATED) return status.error_message();
  // gRPC wraps the one phrase that matters in several that do not.
  const std::string message = status.error_message();
  const size_t last = message.rfind(": ");
  return last == std::string::npos ? message : message.substr(last + 2);
}

bool SaysAny(const std::string& cause, std::initializer_list<const char*> signs) {
  return std::ranges::any_of(signs, [lower = absl::AsciiStrToLower(cause)](const char* sign) {
    return absl::StrContains(lower, sign);
  });
}

// For a connection with TLS that the lighthouse has not refused in words of its own. Those of gRPC
// and OpenSSL say little, and differ between their versions.
std::string WithAdvice(const std::string& cause, const Endpoint& lighthouse) {
  if (SaysAny(cause, {"verify failed", "verify_failed", "asn1", "signature", "ecdsa"})) {
    if (lighthouse.known_by_token) {
      return absl::StrCat("its ", kTokenVariable, " is another, so give both the same; or it has ",
                          "--tls_cert, so set ", kTlsCaVariable);
    }
    return absl::StrCat(cause, "; check that ", kTlsCaVariable, " has signed its certificate, or ",
                        "if it has no --tls_cert, unset that and give no https://");
  }
  if (!SaysAny(cause,
               {"socket closed", "reset", "broken pipe", "end of tcp", "handshake", "ssl"})) {
    return cause;
  }
  if (!lighthouse.known_by_token) return cause + "; check that it uses TLS, with --tls_cert";
  return absl::StrCat(cause, "; check that it was started with ", kTokenVariable, " too");
}

std::shared_ptr<grpc::ChannelCredentials> CredentialsFor(const std::optional<net::Tls>& tls) {
  if (!tls.has_value()) return grpc::InsecureChannelCredentials();
  [[maybe_unused]] static const bool kLimited = (codec::LimitGrpcLog(), true);
  return grpc::SslCredentials({tls->ca, tls->key, tls->cert});
}

}  // namespace

std::shared_ptr<grpc::Channel> Dial(const Endpoint& lighthouse) {
  // Without this, gRPC would stop and start all its threads between two channels.
  [[maybe_unused]] static const bool kInitialised = (grpc_init(), true);
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 3000);  // This is the connection timeout.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 2000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(protocol::kMaxOfferBytes);
  if (lighthouse.known_by_token)
    arguments.SetSslTargetNameOverride(net::kLighthouseCertificateName);
  return grpc::CreateCustomChannel("dns:///" + lighthouse.address.ToString(),
                                   CredentialsFor(lighthouse.tls), arguments);
}

absl::Status Translate(const grpc::Status& status, const Endpoint& lighthouse) {
  const std::string cause = CauseOf(status);
  const bool may_be_tls =
      lighthouse.tls.has_value() && status.error_code() != grpc::UNAUTHENTICATED;
  const bool is_absent = SaysAny(cause, {"refused", "unreachable", "no route", "timed out"}) &&
                         status.error_code() != grpc::UNAUTHENTICATED;
  return Error(
      kPeerLost, "cannot reach the lighthouse at ", lighthouse.address.ToString(), ": ",
      may_be_tls ? WithAdvice(cause, lighthouse) : cause,
      is_absent
          ? "; check that stayline-lighthouse runs there, with a --bind that this host can reach"
          : "");
}

}  // namespace stayline::client
