#include "net/credentials.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "openssl/crypto.h"
#include "openssl/evp.h"
#include "openssl/hmac.h"

#include "base/environment.h"
#include "base/mutex.h"
#include "base/status.h"
#include "net/openssl.h"

namespace stayline::net {
namespace {

constexpr size_t kMaxTokenBytes = 1024;
constexpr size_t kMaxPemBytes = 1 << 20;

absl::StatusOr<std::string> ReadPem(const Tls::Source& source, absl::string_view kind) {
  if (source.path.empty()) return "";
  const auto bad = [&source](const auto&... why) {
    return Error(kBadArgument, source.name, " is '", source.path, "', which ", why...);
  };
  // An error would quote it.
  if (absl::StrContains(source.path, "-----BEGIN")) {
    return Error(kBadArgument, source.name, " must name a file, and not hold its text");
  }
  std::ifstream file(source.path, std::ios::binary);
  if (!file) return bad(ErrnoError("cannot be read", errno).message());
  std::string text(kMaxPemBytes + 1, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMaxPemBytes) return bad("exceeds the limit of ", kMaxPemBytes, " bytes");
  if (!absl::StrContains(text, absl::StrCat(kind, "-----"))) {
    return bad("has no ", absl::AsciiStrToLower(kind), " in PEM format");
  }
  if (absl::StrContains(text, "ENCRYPTED")) return bad("has a passphrase; give a key without one");
  return text;
}

// Whoever sees a public key can test guesses at the token, so each is made to cost 4 MiB and some
// milliseconds. A process pays that once.
absl::StatusOr<Key> Stretch(const std::string& token) {
  constexpr absl::string_view kSalt = "stayline token";
  static auto& mutex = *new Mutex;
  static auto& latest = *new std::pair<std::string, Key>;
  const MutexLock lock(mutex);
  if (latest.first == token) return latest.second;
  Key key = {};
  if (EVP_PBE_scrypt(token.data(), token.size(), reinterpret_cast<const uint8_t*>(kSalt.data()),
                     kSalt.size(), /*N=*/4096, /*r=*/8, /*p=*/1, /*maxmem=*/0, key.data(),
                     key.size()) != 1) {
    return Error(kUnsupported, "OpenSSL cannot derive keys from ", kTokenVariable, " with scrypt");
  }
  latest = {token, key};
  return key;
}

bool SameSecret(absl::string_view a, absl::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

absl::StatusOr<Token> Token::FromEnvironment() {
  std::string text = Environment(kTokenVariable);
  if (text.size() > kMaxTokenBytes || !std::ranges::all_of(text, absl::ascii_isprint)) {
    return Error(kBadArgument, kTokenVariable, " must be one line of at most ", kMaxTokenBytes,
                 " ASCII characters, such as `openssl rand -hex 32` prints");
  }
  if (absl::StartsWith(text, kReadOnlyKeyPrefix)) {
    return Error(kBadArgument, kTokenVariable, " holds a read-only key, which is only for the ",
                 "dashboard and the metrics; set it to the token itself");
  }
  if (text.empty()) return Token();
  ASSIGN_OR_RETURN(const Key root, Stretch(text));
  return Token(std::move(text), root);
}

Key Token::Derive(absl::string_view purpose) const {
  Key key = {};
  HMAC(EVP_sha256(), root_.data(), static_cast<int>(root_.size()),
       reinterpret_cast<const uint8_t*>(purpose.data()), purpose.size(), key.data(), nullptr);
  return key;
}

std::string Token::ReadOnlyKey() const {
  const Key key = Derive("read-only key");
  return absl::StrCat(kReadOnlyKeyPrefix,
                      absl::BytesToHexString({reinterpret_cast<const char*>(key.data()), 16}));
}

bool Token::Is(absl::string_view text) const { return SameSecret(text, text_); }

bool Token::HasReadOnlyKey(absl::string_view text) const { return SameSecret(text, ReadOnlyKey()); }

absl::StatusOr<Tls> Tls::Read(const Source& ca, const Source& cert, const Source& key) {
  if (cert.path.empty() != key.path.empty()) {
    return Error(kBadArgument, "give both ", cert.name, " and ", key.name, ", or neither");
  }
  Tls tls;
  ASSIGN_OR_RETURN(tls.ca, ReadPem(ca, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.cert, ReadPem(cert, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.key, ReadPem(key, "PRIVATE KEY"));
  if (!tls.ca.empty() && openssl::ParseCertificates(tls.ca).empty()) {
    return Error(kBadArgument, ca.name, " is '", ca.path, "', which is damaged");
  }
  if (tls.cert.empty()) return tls;
  const std::vector<openssl::Certificate> chain = openssl::ParseCertificates(tls.cert);
  const openssl::KeyPair pair = openssl::ParseKey(tls.key);
  if (chain.empty() || pair == nullptr ||
      X509_check_private_key(chain.front().get(), pair.get()) != 1) {
    return Error(kBadArgument, cert.name, " and ", key.name,
                 ": the key is not the certificate's, or one of the files is damaged");
  }
  return tls;
}

}  // namespace stayline::net
