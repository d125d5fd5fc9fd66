#include "net/contact.h"

#include <limits>

#include "absl/strings/escaping.h"

#include "base/environment.h"
#include "base/status.h"
#include "base/wire_version.h"
#include "stayline/wire/handle.pb.h"

namespace stayline::net {

absl::StatusOr<Contact> Contact::FromHandle(const std::string& handle) {
  constexpr size_t kMaxHandleBytes = 4096;
  std::string bytes;
  wire::Handle message;
  if (handle.size() > kMaxHandleBytes || !absl::WebSafeBase64Unescape(handle, &bytes) ||
      !message.ParseFromString(bytes) || message.secret().empty() || message.host().empty() ||
      message.port() > std::numeric_limits<uint16_t>::max()) {
    return Error(kBadArgument, "not a Stayline handle");
  }
  RETURN_IF_ERROR(CheckWireVersion("the handle's owner", message.version()));
  return Contact{.secret = message.secret(),
                 .tcp = {.host = message.host(), .port = static_cast<uint16_t>(message.port())},
                 .local_name = message.local_name(),
                 .backend = static_cast<BackendKind>(message.backend()),
                 .encrypts = message.encrypts()};
}

std::string Contact::ToHandle() const {
  wire::Handle message;
  message.set_version(kWireVersion);
  message.set_secret(secret);
  message.set_host(tcp.host);
  message.set_port(tcp.port);
  message.set_local_name(local_name);
  message.set_backend(static_cast<uint32_t>(backend));
  message.set_encrypts(encrypts);
  return absl::WebSafeBase64Escape(message.SerializeAsString());
}

absl::Status Contact::CheckEncrypts(bool ours) const {
  if (encrypts == ours) return absl::OkStatus();
  return Error(kRanksDisagree,
               ours ? "it does not encrypt its connections, as this process does"
                    : "it encrypts its connections, and this process does not",
               "; set ", kTokenVariable, " and ", kEncryptVariable, " alike for all");
}

}  // namespace stayline::net
