// TLS 1.3 between two peers that share a key, under a Socket. Only its source sees libssl.

#ifndef STAYLINE_NET_TLS_SESSION_H_
#define STAYLINE_NET_TLS_SESSION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/bytes.h"
#include "base/mutex.h"
#include "net/credentials.h"

struct ssl_st;

namespace stayline::net {

// The key authenticates both ends, and an ephemeral exchange makes the traffic's keys, so there are
// no certificates. No call waits. Thread-safe.
class TlsSession {
 public:
  enum class Role : uint8_t { kClient, kServer };

  // `socket` is connected and non-blocking, and outlives the session.
  static absl::StatusOr<std::unique_ptr<TlsSession>> Create(int socket, Role role, const Key& key);
  ~TlsSession();

  // Returns whether the handshake is complete. If not, call again once the socket is readable.
  absl::StatusOr<bool> TryHandshake();

  // These three are as in Socket.
  absl::StatusOr<size_t> TrySend(std::span<const Bytes> pieces);
  absl::StatusOr<size_t> TryReceive(MutableBytes bytes);
  bool has_buffered_input() const;

 private:
  struct Callbacks;

  TlsSession(int socket, const Key& key) : socket_(socket), key_(key) {}

  // Appends records to `unsent_`.
  absl::Status Encrypt(Bytes bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether the kernel has taken all of `unsent_`.
  absl::StatusOr<bool> Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For a call of OpenSSL's that has not succeeded. OK if it only lacks input.
  absl::Status Explain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int socket_;
  const Key key_;

  mutable Mutex mutex_;
  ssl_st* ssl_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool established_ ABSL_GUARDED_BY(mutex_) = false;
  // Records are gathered here, since a system call for each would cost more than encrypting it.
  std::vector<char> unsent_ ABSL_GUARDED_BY(mutex_);
  size_t flushed_ ABSL_GUARDED_BY(mutex_) = 0;     // Of `unsent_`.
  size_t unreported_ ABSL_GUARDED_BY(mutex_) = 0;  // The caller's bytes that are in `unsent_`.
  size_t records_with_key_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status read_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_TLS_SESSION_H_
