#include "lighthouse/server/server_tls.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "openssl/ssl.h"

#include "base/environment.h"
#include "base/status.h"
#include "net/openssl.h"
#include "net/token_certificates.h"

namespace stayline::lighthouse {
namespace {

// Each certificate that a caller sends takes time to parse.
constexpr int kMaxChainBytes = 16 << 10;

// gRPC's clients insist on agreeing to HTTP/2.
int SelectHttp2(SSL* /*ssl*/, const uint8_t** chosen, uint8_t* chosen_size, const uint8_t* offered,
                unsigned offered_size, void* /*argument*/) {
  static constexpr std::array<uint8_t, 3> kHttp2 = {2, 'h', '2'};
  const int found = SSL_select_next_proto(const_cast<uint8_t**>(chosen), chosen_size, kHttp2.data(),
                                          kHttp2.size(), offered, offered_size);
  return found == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_NOACK;
}

absl::Status UseCertificate(SSL_CTX* context, const net::Tls& tls) {
  const std::vector<net::openssl::Certificate> chain = net::openssl::ParseCertificates(tls.cert);
  const auto add = [context](const auto& next) {
    return SSL_CTX_add1_chain_cert(context, next.get()) == 1;
  };
  if (!chain.empty() && SSL_CTX_use_certificate(context, chain.front().get()) == 1 &&
      std::all_of(chain.begin() + 1, chain.end(), add) &&
      SSL_CTX_use_PrivateKey(context, net::openssl::ParseKey(tls.key).get()) == 1) {
    return absl::OkStatus();
  }
  const char* why = ERR_reason_error_string(ERR_get_error());
  return Error(kBadArgument, "OpenSSL refuses --tls_cert: ", why == nullptr ? "no reason" : why);
}

// Whether `authority` has signed the key with which the caller has signed the handshake. The
// certificate that says so is the caller's first, or follows those from the user's own CA.
bool ProvesToken(const SSL* ssl, const X509* authority) {
  X509* const first = SSL_get0_peer_certificate(ssl);
  if (first == nullptr || X509_get0_pubkey(first) == nullptr) return false;
  const auto proves = [&](X509* certificate) {
    const EVP_PKEY* key = X509_get0_pubkey(certificate);
    return key != nullptr && EVP_PKEY_eq(X509_get0_pubkey(first), key) == 1 &&
           X509_verify(certificate, X509_get0_pubkey(authority)) == 1;
  };
  const auto* rest = SSL_get_peer_cert_chain(ssl);
  for (int i = 0; i < sk_X509_num(rest); ++i) {
    if (proves(sk_X509_value(rest, i))) return true;
  }
  return proves(first);
}

template <typename... Pieces>
absl::Status Refuse(const Pieces&... why) {
  return Error(absl::StatusCode::kUnauthenticated, why...);
}

}  // namespace

bool ServerTls::Session::Decrypt(absl::string_view received, std::string& plain,
                                 std::string& reply) {
  ERR_clear_error();
  const int size = static_cast<int>(received.size());
  if (BIO_write(SSL_get_rbio(ssl_.get()), received.data(), size) != size) return false;
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;
  int count = 0;
  while ((count = SSL_read(ssl_.get(), record.data(), record.size())) > 0) {
    plain.append(record.data(), count);
  }
  const bool open = SSL_get_error(ssl_.get(), count) == SSL_ERROR_WANT_READ;
  TakeOutput(reply);
  return open;
}

bool ServerTls::Session::Encrypt(absl::string_view plain, std::string& reply) {
  ERR_clear_error();
  const int size = static_cast<int>(plain.size());
  const bool open = SSL_write(ssl_.get(), plain.data(), size) == size;
  TakeOutput(reply);
  return open;
}

bool ServerTls::Session::established() const { return SSL_is_init_finished(ssl_.get()) == 1; }

void ServerTls::Session::TakeOutput(std::string& reply) {
  BIO* const output = SSL_get_wbio(ssl_.get());
  const size_t start = reply.size();
  reply.resize(start + BIO_ctrl_pending(output));
  BIO_read(output, reply.data() + start, static_cast<int>(reply.size() - start));
}

absl::StatusOr<ServerTls> ServerTls::Create(const net::Token& token, const net::Tls& own) {
  ServerTls tls;
  tls.has_own_certificate_ = !own.cert.empty();
  tls.has_client_ca_ = !own.ca.empty();
  net::Tls derived;
  if (!token.empty()) {
    ASSIGN_OR_RETURN(derived, net::LighthouseCertificates(token));
    tls.token_authority_ = std::move(net::openssl::ParseCertificates(derived.ca).at(0));
  }
  tls.context_ = {SSL_CTX_new(TLS_server_method()), SSL_CTX_free};
  SSL_CTX* const context = tls.context_.get();
  if (context == nullptr) return Error(kUnsupported, "OpenSSL cannot serve TLS");
  RETURN_IF_ERROR(UseCertificate(context, tls.has_own_certificate_ ? own : derived));
  for (const net::openssl::Certificate& ca : net::openssl::ParseCertificates(own.ca)) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context), ca.get());
  }
  if (tls.has_client_ca_ || !token.empty()) {
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, [](int, X509_STORE_CTX*) { return 1; });
  }
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  // A caller chooses the group, and the others cost many times as much.
  if (SSL_CTX_set1_groups_list(context, "X25519:P-256") != 1) {
    SSL_CTX_set1_groups_list(context, "P-256");  // In FIPS mode.
  }
  SSL_CTX_set_max_cert_list(context, kMaxChainBytes);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
  SSL_CTX_set_alpn_select_cb(context, SelectHttp2, nullptr);
  return tls;
}

absl::StatusOr<ServerTls::Session> ServerTls::NewSession() const {
  Session session;
  session.ssl_ = {SSL_new(context_.get()), SSL_free};
  net::openssl::Bio input(BIO_new(BIO_s_mem()));
  net::openssl::Bio output(BIO_new(BIO_s_mem()));
  if (session.ssl_ == nullptr || input == nullptr || output == nullptr) {
    return Error(kExhausted, "there is no memory for TLS");
  }
  SSL_set_bio(session.ssl_.get(), input.release(), output.release());
  SSL_set_accept_state(session.ssl_.get());
  return session;
}

absl::Status ServerTls::Check(const Session& session) const {
  const SSL* ssl = session.ssl_.get();
  const bool has_certificate = SSL_get0_peer_certificate(ssl) != nullptr;
  if (has_client_ca_ && (!has_certificate || SSL_get_verify_result(ssl) != X509_V_OK)) {
    return Refuse("it wants ", kTlsCertVariable, " to be a valid certificate from its ",
                  "--tls_client_ca");
  }
  if (token_authority_ == nullptr || ProvesToken(ssl, token_authority_.get())) {
    return absl::OkStatus();
  }
  if (!has_certificate) return Refuse("it wants a token, as in ", kTokenVariable);
  return Refuse("its ", kTokenVariable, " is another, or is not set here; give both the same");
}

absl::Status ServerTls::RefusalOfPlaintext() const {
  if (!has_own_certificate_) return Refuse("it wants a token, as in ", kTokenVariable);
  return Refuse("it uses TLS; set ", kTlsCaVariable, ", or give its address with https://");
}

}  // namespace stayline::lighthouse
