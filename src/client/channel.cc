#include "client/channel.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/match.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

#include "base/environment.h"
#include "base/status.h"
#include "protocol/messages.h"

namespace stayline::client {
namespace {

std::string CauseOf(const grpc::Status& status) {
  if (status.ok()) return "it closed the connection";
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) return "it does not answer";
  if (status.error_code() == grpc::UNIMPLEMENTED) {
    return "some other gRPC service answers there";
  }
  // gRPC wraps the one phrase that matters in several that do not.
  const std::string message = status.error_message();
  const size_t last = message.rfind(": ");
  return last == std::string::npos ? message : message.substr(last + 2);
}

// A side that is content with a handshake is not told why the other hangs up.
std::string AdviceOn(const std::string& cause, const Endpoint& lighthouse) {
  const auto says = [lower = absl::AsciiStrToLower(cause)](const char* words) {
    return absl::StrContains(lower, words);
  };
  constexpr std::array kSigns = {"socket closed", "reset",     "broken pipe",
                                 "end of tcp",    "handshake", "ssl"};
  if (std::ranges::none_of(kSigns, says)) return "";
  if (!lighthouse.tls.has_value()) return absl::StrCat("; if it uses TLS, set ", kTlsCaVariable);
  return absl::StrCat("; check that it uses TLS, that ", kTlsCaVariable,
                      " has signed its certificate, and whether it wants ", kTlsCertVariable);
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
  const std::optional<net::Tls>& tls = lighthouse.tls;
  return grpc::CreateCustomChannel("dns:///" + lighthouse.address.ToString(),
                                   tls.has_value()
                                       ? grpc::SslCredentials({tls->ca, tls->key, tls->cert})
                                       : grpc::InsecureChannelCredentials(),
                                   arguments);
}

void Authorize(grpc::ClientContext& call, const Endpoint& lighthouse) {
  if (!lighthouse.token.empty()) call.AddMetadata("authorization", lighthouse.token.Header());
}

absl::Status Translate(const grpc::Status& status, const Endpoint& lighthouse) {
  const std::string cause = CauseOf(status);
  return Error(kPeerLost, "cannot reach the lighthouse at ", lighthouse.address.ToString(), ": ",
               cause, AdviceOn(cause, lighthouse));
}

}  // namespace stayline::client
