// Ownership of OpenSSL's objects, and PEM text as such objects. It is for sources, not headers.

#ifndef STAYLINE_NET_OPENSSL_H_
#define STAYLINE_NET_OPENSSL_H_

#include <memory>
#include <vector>

#include "absl/strings/string_view.h"
#include "openssl/err.h"
#include "openssl/evp.h"
#include "openssl/pem.h"
#include "openssl/x509.h"

namespace stayline::net::openssl {

template <auto kFree>
struct Deleter {
  void operator()(auto* object) const { kFree(object); }
};

using Bio = std::unique_ptr<BIO, Deleter<BIO_free>>;
using Certificate = std::unique_ptr<X509, Deleter<X509_free>>;
using KeyPair = std::unique_ptr<EVP_PKEY, Deleter<EVP_PKEY_free>>;

inline Bio Reading(absl::string_view text) {
  return Bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// Those up to the first that is damaged.
inline std::vector<Certificate> ParseCertificates(absl::string_view pem) {
  std::vector<Certificate> all;
  const Bio text = Reading(pem);
  while (X509* next = PEM_read_bio_X509_AUX(text.get(), nullptr, nullptr, nullptr)) {
    all.emplace_back(next);
  }
  ERR_clear_error();
  return all;
}

// Null if it is damaged.
inline KeyPair ParseKey(absl::string_view pem) {
  return KeyPair(PEM_read_bio_PrivateKey(Reading(pem).get(), nullptr, nullptr, nullptr));
}

}  // namespace stayline::net::openssl

#endif  // STAYLINE_NET_OPENSSL_H_
