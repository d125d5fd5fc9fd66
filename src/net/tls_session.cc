#include "net/tls_session.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "openssl/bio.h"
#include "openssl/err.h"
#include "openssl/ssl.h"

#include "base/environment.h"
#include "base/status.h"
#include "net/link_error.h"

namespace stayline::net {
namespace {

constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// The most for one system call. It stays in a core's cache between the cipher and the kernel.
constexpr size_t kBatchBytes = 128 << 10;
// AES-GCM is good for some 2^24 records with one key (RFC 8446, 5.5), which a connection sends in
// minutes, and OpenSSL does not count them.
constexpr size_t kRecordsPerKey = 1 << 16;

absl::Status TakeOpenSslError(absl::StatusCode code, absl::string_view what) {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return Error(code, what, ": ", reason != nullptr ? reason : "unknown error");
}

}  // namespace

// OpenSSL calls these from within a session's methods, so with its lock held.
struct TlsSession::Callbacks {
  static TlsSession& Of(BIO* bio) { return *static_cast<TlsSession*>(BIO_get_data(bio)); }

  static int Write(BIO* bio, const char* data, int size) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    std::vector<char>& unsent = Of(bio).unsent_;
    unsent.insert(unsent.end(), data, data + size);
    return size;
  }

  static int Read(BIO* bio, char* data, int size) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    TlsSession& session = Of(bio);
    const ssize_t received = recv(session.socket_, data, size, 0);
    BIO_clear_retry_flags(bio);
    if (received > 0) return static_cast<int>(received);
    if (received == 0) {
      session.read_error_ = Error(kPeerLost, "connection closed");
    } else if (errno != EAGAIN && errno != EINTR) {
      session.read_error_ = TransferError(errno);
    }
    BIO_set_retry_read(bio);
    return -1;
  }

  static unsigned GiveKey(SSL* ssl, const char* /*identity*/, uint8_t* key, unsigned /*room*/) {
    const Key& ours = Of(SSL_get_rbio(ssl)).key_;
    std::ranges::copy(ours, key);
    return sizeof(Key);
  }

  static unsigned OfferKey(SSL* ssl, const char* /*hint*/, char* identity, unsigned room_for_that,
                           uint8_t* key, unsigned room) {
    OPENSSL_strlcpy(identity, "stayline", room_for_that);
    return GiveKey(ssl, identity, key, room);
  }

  static BIO_METHOD* MakeMethod() {
    BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "stayline");
    if (method == nullptr) return nullptr;
    BIO_meth_set_write(method, Write);
    BIO_meth_set_read(method, Read);
    BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return method;
  }

  static SSL_CTX* MakeContext() {
    SSL_CTX* context = SSL_CTX_new(TLS_method());
    if (context == nullptr) return nullptr;
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set1_groups_list(context, "X25519:P-256");  // A system may prefer a far slower one.
    SSL_CTX_set_psk_client_callback(context, OfferKey);
    SSL_CTX_set_psk_server_callback(context, GiveKey);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, kBatchBytes);
    return context;
  }
};

absl::StatusOr<std::unique_ptr<TlsSession>> TlsSession::Create(int socket, Role role,
                                                               const Key& key) {
  static SSL_CTX* const context = Callbacks::MakeContext();
  static BIO_METHOD* const method = Callbacks::MakeMethod();
  std::unique_ptr<TlsSession> session(new TlsSession(socket, key));
  const MutexLock lock(session->mutex_);
  session->ssl_ = context != nullptr && method != nullptr ? SSL_new(context) : nullptr;
  BIO* const bio = session->ssl_ != nullptr ? BIO_new(method) : nullptr;
  if (bio == nullptr) return TakeOpenSslError(kExhausted, "cannot set TLS up");
  BIO_set_data(bio, session.get());
  BIO_set_init(bio, 1);
  SSL_set_bio(session->ssl_, bio, bio);
  if (role == Role::kClient) {
    // Nobody is trusted, so a server that answers with a certificate instead is refused.
    SSL_set_verify(session->ssl_, SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(session->ssl_);
  } else {
    SSL_set_accept_state(session->ssl_);
  }
  return session;
}

TlsSession::~TlsSession() { SSL_free(ssl_); }

absl::StatusOr<bool> TlsSession::TryHandshake() {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(read_error_);
  if (established_) return true;
  ERR_clear_error();
  established_ = SSL_do_handshake(ssl_) == 1;
  // A new socket has room for a handshake's few hundred bytes, or for the alert that ends it.
  const absl::Status flushed = Flush().status();
  if (!established_) RETURN_IF_ERROR(Explain());
  RETURN_IF_ERROR(flushed);
  return established_;
}

absl::StatusOr<size_t> TlsSession::TrySend(std::span<const Bytes> pieces) {
  const MutexLock lock(mutex_);
  if (unreported_ == 0) {
    // Short pieces, such as a header and what follows it, share a record.
    std::array<std::byte, kRecordBytes> record;
    size_t filled = 0;
    for (Bytes piece : pieces) {
      piece = piece.first(std::min(piece.size(), kBatchBytes - unreported_));
      unreported_ += piece.size();
      if (filled > 0 || piece.size() < record.size()) {
        const size_t taken = std::min(piece.size(), record.size() - filled);
        std::ranges::copy(piece.first(taken), record.begin() + filled);
        filled += taken;
        piece = piece.subspan(taken);
        if (piece.empty()) continue;
      }
      RETURN_IF_ERROR(Encrypt(std::span(record).first(std::exchange(filled, 0))));
      RETURN_IF_ERROR(Encrypt(piece));
    }
    RETURN_IF_ERROR(Encrypt(std::span(record).first(filled)));
  }
  ASSIGN_OR_RETURN(const bool flushed, Flush());
  return flushed ? std::exchange(unreported_, 0) : 0;
}

absl::StatusOr<size_t> TlsSession::TryReceive(MutableBytes bytes) {
  const MutexLock lock(mutex_);
  size_t total = 0;
  for (bool more = read_error_.ok(); more && total < bytes.size();) {
    size_t size = 0;
    ERR_clear_error();
    if (SSL_read_ex(ssl_, &bytes[total], bytes.size() - total, &size) != 1) {
      Explain().IgnoreError();
      break;
    }
    total += size;
    more = SSL_has_pending(ssl_) != 0;
  }
  if (total == 0) RETURN_IF_ERROR(read_error_);
  return total;
}

bool TlsSession::has_buffered_input() const {
  const MutexLock lock(mutex_);
  return SSL_has_pending(ssl_) != 0;
}

absl::Status TlsSession::Encrypt(Bytes bytes) {
  if (bytes.empty()) return absl::OkStatus();
  records_with_key_ += (bytes.size() + kRecordBytes - 1) / kRecordBytes;
  if (records_with_key_ > kRecordsPerKey &&
      SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) == 1) {
    records_with_key_ = 0;
  }
  size_t size = 0;
  if (SSL_write_ex(ssl_, bytes.data(), bytes.size(), &size) == 1) return absl::OkStatus();
  return TakeOpenSslError(kPeerLost, "TLS failed");
}

absl::StatusOr<bool> TlsSession::Flush() {
  if (flushed_ < unsent_.size()) {
    const ssize_t sent = send(socket_, &unsent_[flushed_], unsent_.size() - flushed_, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return TransferError(errno);
    flushed_ += std::max<ssize_t>(sent, 0);
    if (flushed_ < unsent_.size()) return false;
  }
  unsent_.clear();
  flushed_ = 0;
  return true;
}

absl::Status TlsSession::Explain() {
  if (SSL_get_error(ssl_, -1) == SSL_ERROR_WANT_READ) return read_error_;
  read_error_ = established_
                    ? TakeOpenSslError(kPeerLost, "what came is not what the peer has sent")
                    : WithSuffix(TakeOpenSslError(kPeerLost, "the TLS handshake failed"),
                                 "; is its ", kTokenVariable, " another?");
  shutdown(socket_, SHUT_RDWR);  // So that a caller who polls next comes back for the error.
  return read_error_;
}

}  // namespace stayline::net
