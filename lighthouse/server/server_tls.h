// The lighthouse's end of TLS 1.3, over OpenSSL. It works on bytes in memory, so the Gate decides
// how many it sees. gRPC's own would run each stranger's handshake on the thread that hears
// heartbeats, and could not tell a caller why it is refused.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_SERVER_TLS_H_
#define STAYLINE_LIGHTHOUSE_SERVER_SERVER_TLS_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "openssl/ossl_typ.h"

#include "net/credentials.h"

namespace stayline::lighthouse {

// The certificate that the lighthouse shows, and those that it asks for.
class ServerTls {
 public:
  // One connection. Its handshake succeeds whatever certificate the caller has, and Check judges
  // that.
  class Session {
   public:
    // Each appends what is to be sent to `reply`, and returns false if the connection has ended.
    bool Decrypt(absl::string_view received, std::string& plain, std::string& reply);
    bool Encrypt(absl::string_view plain, std::string& reply);

    bool established() const;

   private:
    friend class ServerTls;
    void TakeOutput(std::string& reply);

    std::shared_ptr<SSL> ssl_;
  };

  // With no certificate in `own`, the lighthouse shows one that is made from the token.
  static absl::StatusOr<ServerTls> Create(const net::Token& token, const net::Tls& own);

  absl::StatusOr<Session> NewSession() const;

  // For an established session. If it is not admitted, the message is for its caller.
  absl::Status Check(const Session& session) const;
  // What a caller that does not use TLS is told.
  absl::Status RefusalOfPlaintext() const;

 private:
  std::shared_ptr<SSL_CTX> context_;
  std::shared_ptr<X509> token_authority_;  // Null with no token.
  bool has_own_certificate_ = false;
  bool has_client_ca_ = false;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_SERVER_TLS_H_
