// The library's only use of the socket calls, which it translates into Status.

#ifndef STAYLINE_NET_SOCKET_H_
#define STAYLINE_NET_SOCKET_H_

#include <cstddef>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/bytes.h"
#include "base/fd.h"
#include "net/address.h"
#include "net/waiter.h"

namespace stayline::net {

// A non-blocking stream socket, TCP or Unix. It raises no SIGPIPE and does not survive exec.
class Socket {
 public:
  Socket() = default;

  static absl::StatusOr<Socket> Listen(const SocketAddress& address);
  // The socket starts with a link timeout of a few seconds.
  static absl::StatusOr<Socket> Connect(const SocketAddress& address, const Waiter& waiter);

  // Two connected Unix sockets.
  static absl::StatusOr<std::pair<Socket, Socket>> Pair();
  // A socket that another process has opened and passed on.
  static Socket Adopt(Fd fd);

  // The next connection of a listening socket; not valid() if there is none.
  absl::StatusOr<Socket> TryAccept() const;

  // Each moves what it can without waiting, and returns how many bytes that was. The end of the
  // stream is kPeerLost.
  absl::StatusOr<size_t> TrySend(std::span<const Bytes> pieces) const;
  absl::StatusOr<size_t> TryReceive(MutableBytes bytes) const;

  // Each moves all of `bytes`.
  absl::Status Send(Bytes bytes, const Waiter& waiter) const;
  absl::Status Receive(MutableBytes bytes, const Waiter& waiter) const;

  // Passes a descriptor over a Unix socket. One that is not valid, or that the receiver has no room
  // for, arrives as not valid.
  absl::Status SendFd(const Fd& fd, const Waiter& waiter) const;
  absl::StatusOr<Fd> ReceiveFd(const Waiter& waiter) const;

  // Breaks a TCP connection whose far machine acknowledges nothing for this long. Only for one on
  // which little is sent: a peer that is slow to read would look the same.
  void SetLinkTimeout(absl::Duration timeout) const;
  // For a socket that poll says is broken: whether that is the network's doing, not the peer's.
  static bool LinkIsDown(int fd);

  // Ends the stream both ways, even if a forked child shares it, and wakes whoever polls it here.
  // May be called from any thread.
  void Shutdown() const;

  bool valid() const { return fd_.valid(); }
  bool is_local() const { return family_ == AF_UNIX; }
  int fd() const { return fd_.get(); }
  const Fd& descriptor() const { return fd_; }

 private:
  Socket(Fd fd, int family);
  static absl::StatusOr<Socket> Open(int family);

  Fd fd_;
  int family_ = AF_UNSPEC;
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_SOCKET_H_
