#include "net/token_certificates.h"

#include <array>
#include <string>
#include <vector>

#include "openssl/x509v3.h"

#include "base/environment.h"
#include "base/status.h"
#include "net/openssl.h"

namespace stayline::net {
namespace {

struct Subject {
  const char* name;  // Also the purpose for which its key is derived.
  const char* constraints;
  const char* usage;
};

constexpr Subject kAuthority = {"authority.stayline.invalid", "critical,CA:TRUE",
                                "serverAuth,clientAuth"};
constexpr Subject kLighthouse = {kLighthouseCertificateName, "critical,CA:FALSE", "serverAuth"};
constexpr Subject kCaller = {"caller.stayline.invalid", "critical,CA:FALSE", "clientAuth"};

openssl::KeyPair DeriveKeyPair(const Token& token, const Subject& subject) {
  Key secret = token.Derive(subject.name);
  secret[0] &= 0x7f;  // It must be less than the curve's order.
  // RFC 5915's ECPrivateKey, with the curve's name and no public key, which OpenSSL works out.
  constexpr auto kBefore = std::to_array<uint8_t>({0x30, 0x31, 0x02, 0x01, 0x01, 0x04, 0x20});
  constexpr auto kAfter = std::to_array<uint8_t>(
      {0xa0, 0x0a, 0x06, 0x08, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07});
  std::array<uint8_t, kBefore.size() + sizeof(Key) + kAfter.size()> der = {};
  std::ranges::copy(kAfter,
                    std::ranges::copy(secret, std::ranges::copy(kBefore, der.begin()).out).out);
  const uint8_t* next = der.data();
  return openssl::KeyPair(d2i_PrivateKey(EVP_PKEY_EC, nullptr, &next, der.size()));
}

bool SetCommonName(X509_NAME* name, const char* text) {
  return X509_NAME_add_entry_by_NID(name, NID_commonName, MBSTRING_ASC,
                                    reinterpret_cast<const uint8_t*>(text), -1, -1, 0) == 1;
}

bool AddExtension(X509* certificate, int kind, const std::string& value) {
  const std::unique_ptr<X509_EXTENSION, openssl::Deleter<X509_EXTENSION_free>> extension(
      X509V3_EXT_nconf_nid(nullptr, nullptr, kind, value.c_str()));
  return extension != nullptr && X509_add_ext(certificate, extension.get(), -1) == 1;
}

// What `write` puts into a BIO, if it returns true.
absl::StatusOr<std::string> PemFrom(const auto& write) {
  const openssl::Bio pem(BIO_new(BIO_s_mem()));
  if (pem == nullptr || !write(pem.get())) {
    return Error(kUnsupported, "OpenSSL cannot make P-256 certificates from ", kTokenVariable);
  }
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(pem.get(), &text);
  return std::string(text, size);
}

// It is valid at all times, so that no clock matters.
absl::StatusOr<std::string> Issue(const Subject& subject, EVP_PKEY* key, EVP_PKEY* authority) {
  const openssl::Certificate owner(X509_new());
  X509* const made = owner.get();
  return PemFrom([&](BIO* pem) {
    return made != nullptr && key != nullptr && authority != nullptr &&
           X509_set_version(made, 2) == 1 &&
           ASN1_INTEGER_set(X509_get_serialNumber(made), subject.name[0]) == 1 &&
           ASN1_TIME_set_string(X509_getm_notBefore(made), "700101000000Z") == 1 &&
           ASN1_TIME_set_string(X509_getm_notAfter(made), "99991231235959Z") == 1 &&
           SetCommonName(X509_get_subject_name(made), subject.name) &&
           SetCommonName(X509_get_issuer_name(made), kAuthority.name) &&
           X509_set_pubkey(made, key) == 1 &&
           AddExtension(made, NID_basic_constraints, subject.constraints) &&
           AddExtension(made, NID_ext_key_usage, subject.usage) &&
           AddExtension(made, NID_subject_alt_name, absl::StrCat("DNS:", subject.name)) &&
           X509_sign(made, authority, EVP_sha256()) > 0 && PEM_write_bio_X509(pem, made) == 1;
  });
}

absl::StatusOr<Tls> CertificatesFor(const Token& token, const Subject& subject, EVP_PKEY* key) {
  const openssl::KeyPair authority = DeriveKeyPair(token, kAuthority);
  Tls tls;
  ASSIGN_OR_RETURN(tls.ca, Issue(kAuthority, authority.get(), authority.get()));
  ASSIGN_OR_RETURN(tls.cert, Issue(subject, key, authority.get()));
  ASSIGN_OR_RETURN(tls.key, PemFrom([key](BIO* pem) {
                     return PEM_write_bio_PrivateKey(pem, key, nullptr, nullptr, 0, nullptr,
                                                     nullptr) == 1;
                   }));
  return tls;
}

}  // namespace

absl::StatusOr<Tls> LighthouseCertificates(const Token& token) {
  return CertificatesFor(token, kLighthouse, DeriveKeyPair(token, kLighthouse).get());
}

absl::StatusOr<Tls> CallerCertificates(const Token& token, const Tls& own) {
  if (own.cert.empty()) return CertificatesFor(token, kCaller, DeriveKeyPair(token, kCaller).get());
  ASSIGN_OR_RETURN(Tls tls, CertificatesFor(token, kCaller, openssl::ParseKey(own.key).get()));
  tls.cert = absl::StrCat(own.cert, "\n", tls.cert);
  return tls;
}

}  // namespace stayline::net
