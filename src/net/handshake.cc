#include "net/handshake.h"

#include <cstddef>

#include "openssl/crypto.h"
#include "openssl/hmac.h"

#include "base/bytes.h"
#include "base/random.h"
#include "base/wire_version.h"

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
