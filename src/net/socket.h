// The library's only use of the socket calls, which it translates into Status.

#ifndef STAYLINE_NET_SOCKET_H_
#define STAYLINE_NET_SOCKET_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/bytes.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "net/address.h"
#include "net/tls_session.h"
#include "net/waiter.h"

namespace stayline::net {

// A non-blocking stream socket, TCP or Unix. It raises no SIGPIPE and does not survive exec.
class Socket {
 public:
  Socket() = default;

  static absl::StatusOr<Socket> Listen(const SocketAddress& address);
  // The socket starts with a link timeout of a few seconds.
  static absl::StatusOr<Socket> Connect(const SocketAddress& address, const Waiter& waiter);
  // The same without waiting. The socket becomes writable when TryConnect has its answer.
  static absl::StatusOr<Socket> BeginConnect(const SocketAddress& address);
  absl::StatusOr<bool> TryConnect() const;

  // Two connected Unix sockets.
  static absl::StatusOr<std::pair<Socket, Socket>> Pair();
  // A socket that another process has opened and passed on.
  static Socket Adopt(Fd fd);

  // The next connection of a listening socket; not valid() if there is none.
  absl::StatusOr<Socket> TryAccept() const;

  // Puts TLS under all that follows. Nothing may be moved until TryHandshake has returned true,
  // which it always does without TLS; until then, call it whenever the socket is readable.
  absl::Status Encrypt(TlsSession::Role role, const Key& key);
  absl::StatusOr<bool> TryHandshake() const;

  // Each moves what it can without waiting, and returns how many bytes that was. The end of the
  // stream is kPeerLost. Bytes that TrySend has not counted must be the first of its next call.
  absl::StatusOr<size_t> TrySend(std::span<const Bytes> pieces) const;
  absl::StatusOr<size_t> TryReceive(MutableBytes bytes) const;
  // Whether TLS has read ahead, so that poll may not tell of the next bytes. That cannot be once
  // TryReceive has returned fewer than it was asked for.
  bool has_buffered_input() const { return tls_ != nullptr && tls_->has_buffered_input(); }

  // Each moves all of `bytes`.
  absl::Status Send(Bytes bytes, const Waiter& waiter) const;
  absl::Status Receive(MutableBytes bytes, const Waiter& waiter) const;

  // Passes a descriptor over a Unix socket. One that is not valid, or that the receiver has no room
  // for, arrives as not valid.
  absl::Status SendFd(const Fd& fd, const Waiter& waiter) const;
  absl::StatusOr<Fd> ReceiveFd(const Waiter& waiter) const;
  // The same without waiting: false if there is no room, and nothing if none has come.
  absl::StatusOr<bool> TrySendFd(const Fd& fd) const;
  absl::StatusOr<std::optional<Fd>> TryReceiveFd() const;

  // Breaks a TCP connection whose far machine acknowledges nothing for this long. Only for one on
  // which little is sent: a peer that is slow to read would look the same.
  void SetLinkTimeout(absl::Duration timeout) const;
  // For a socket that poll says is broken: whether that is the network's doing, not the peer's.
  // That holds even if another thread's call has met the error first.
  bool LinkIsDown() const;
  // Whether TCP has had to send its oldest bytes again, and still has no answer.
  bool IsRetransmitting() const;
  // The bytes that TCP has yet to get to the far machine.
  size_t Unacknowledged() const;
  // The shortest that TCP has measured. 0 if it has none.
  uint32_t RoundTripMicros() const;

  // Ends the stream both ways, even if a forked child shares it, and wakes whoever polls it here.
  // May be called from any thread.
  void Shutdown() const;
  // The same for the peer, but what has been written is still delivered if the peer writes more.
  void ShutdownWrites() const;

  bool valid() const { return fd_.valid(); }
  bool is_local() const { return family_ == AF_UNIX; }
  int fd() const { return fd_.get(); }
  const Fd& descriptor() const { return fd_; }

 private:
  // The kernel reports an error only once.
  struct Link {
    Mutex mutex;
    bool down ABSL_GUARDED_BY(mutex) = false;
  };

  Socket(Fd fd, int family);
  // Runs a send or a receive, and notes if it fails for the link.
  absl::StatusOr<size_t> Transfer(absl::FunctionRef<absl::StatusOr<size_t>()> call) const;
  static absl::StatusOr<Socket> Open(int family);

  Fd fd_;
  int family_ = AF_UNSPEC;
  std::unique_ptr<TlsSession> tls_;
  std::unique_ptr<Link> link_;  // For TCP.
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_SOCKET_H_
