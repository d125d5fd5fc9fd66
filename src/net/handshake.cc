#include "net/handshake.h"

#include <cstddef>

#include "openssl/crypto.h"
#include "openssl/hmac.h"

#include "base/bytes.h"
#include "base/environment.h"
#include "base/random.h"
#include "base/status.h"
#include "base/switch.h"
#include "base/text.h"
#include "base/wire_version.h"
#include "net/interface.h"

namespace stayline::net {
namespace {

constexpr uint32_t kMagic = 0x4e4c5453;  // "STLN"

Proof Sign(Bytes message, const std::string& secret) {
  Proof proof = {};
  HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
       reinterpret_cast<const unsigned char*>(message.data()), message.size(), proof.data(),
       nullptr);
  return proof;
}

Proof SignFields(const Greeting& greeting, const std::string& secret) {
  return Sign(BytesOf(greeting).first(offsetof(Greeting, proof)), secret);
}

}  // namespace

absl::StatusOr<CallOptions> CallOptions::Of(const NetworkOptions& network) {
  CallOptions options;
  ASSIGN_OR_RETURN(options.transport, ChooseTransport(network));
  ASSIGN_OR_RETURN(const Token token, Token::FromEnvironment());
  ASSIGN_OR_RETURN(const std::optional<bool> wanted, ReadSwitch(network.encrypt, kEncryptVariable));
  const bool encrypt = wanted.value_or(!token.empty());
  if (encrypt && token.empty()) {
    return Error(kBadArgument, "encryption takes its keys from ", kTokenVariable,
                 ", which is not set");
  }
  if (encrypt) options.key = token.Derive("peers");
  return options;
}

Key TlsKeyFor(const Key& from_token, const std::string& secret) {
  return Sign(BytesOf(secret), std::string(from_token.begin(), from_token.end()));
}

Greeting MakeGreeting(const Purpose& purpose, const std::string& secret) {
  Greeting greeting = {
      .magic = kMagic, .version = kWireVersion, .purpose = purpose, .nonce = RandomNonce()};
  greeting.proof = SignFields(greeting, secret);
  return greeting;
}

bool IsGenuine(const Greeting& greeting, const std::string& secret) {
  return greeting.magic == kMagic && greeting.version == kWireVersion &&
         SameProof(greeting.proof, SignFields(greeting, secret));
}

Proof MakeAnswer(const Greeting& greeting, const std::string& secret) {
  return Sign(BytesOf(greeting), secret);
}

bool SameProof(const Proof& a, const Proof& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace stayline::net
