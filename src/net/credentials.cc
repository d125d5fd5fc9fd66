#include "net/credentials.h"

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "openssl/crypto.h"

#include "base/environment.h"
#include "base/status.h"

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

}  // namespace

absl::StatusOr<Token> Token::FromEnvironment() {
  std::string text = Environment(kTokenVariable);
  if (text.size() > kMaxTokenBytes || !std::ranges::all_of(text, absl::ascii_isprint)) {
    return Error(kBadArgument, kTokenVariable, " must be one line of at most ", kMaxTokenBytes,
                 " ASCII characters, such as `openssl rand -hex 32` prints");
  }
  return Token(std::move(text));
}

absl::Status Token::Check(absl::string_view header) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (empty()) return absl::OkStatus();
  if (!absl::StartsWithIgnoreCase(header, kScheme)) {
    return absl::UnauthenticatedError(absl::StrCat("it wants a token, as in ", kTokenVariable));
  }
  const absl::string_view given = absl::StripAsciiWhitespace(header.substr(kScheme.size()));
  if (given.size() != text_.size() ||
      CRYPTO_memcmp(given.data(), text_.data(), given.size()) != 0) {
    return absl::UnauthenticatedError(absl::StrCat("its ", kTokenVariable, " is another"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tls> Tls::Read(const Source& ca, const Source& cert, const Source& key) {
  if (cert.path.empty() != key.path.empty()) {
    return Error(kBadArgument, "give both ", cert.name, " and ", key.name, ", or neither");
  }
  Tls tls;
  ASSIGN_OR_RETURN(tls.ca, ReadPem(ca, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.cert, ReadPem(cert, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.key, ReadPem(key, "PRIVATE KEY"));
  return tls;
}

}  // namespace stayline::net
