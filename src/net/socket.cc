#include "net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/status.h"
#include "net/forks.h"

namespace stayline::net {
namespace {

// A silent TCP peer is probed after this long, and given up after this many lost probes. A peer
// that is merely busy passes, since its kernel answers.
constexpr int kKeepAliveSeconds = 1;
constexpr int kKeepAliveProbes = 12;
// Time for three attempts to connect.
constexpr absl::Duration kDialTimeout = absl::Seconds(5);

void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof(value));
}

int TakeError(int fd) {
  int error = 0;
  socklen_t length = sizeof(error);
  getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length);
  return error;
}

// Interprets what a send or a receive returned.
absl::StatusOr<size_t> Moved(ssize_t result) {
  if (result > 0) return static_cast<size_t>(result);
  if (result == 0) return Error(kPeerLost, "connection closed");
  if (errno == EAGAIN || errno == EINTR) return 0;
  return ErrnoError("connection failed", errno);
}

// One byte, with room for a descriptor beside it.
struct FdMessage {
  char byte = 0;
  iovec payload = {.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {.msg_iov = &payload,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

}  // namespace

Socket::Socket(Fd fd, int family) : fd_(std::move(fd)), family_(family) {
  if (is_local()) return;
  SetOption(fd_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(fd_.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(fd_.get(), IPPROTO_TCP, TCP_KEEPIDLE, kKeepAliveSeconds);
  SetOption(fd_.get(), IPPROTO_TCP, TCP_KEEPINTVL, kKeepAliveSeconds);
  SetOption(fd_.get(), IPPROTO_TCP, TCP_KEEPCNT, kKeepAliveProbes);
}

absl::StatusOr<Socket> Socket::Open(int family) {
  Fd fd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return ErrnoError("cannot open a socket", errno);
  return Socket(std::move(fd), family);
}

absl::StatusOr<Socket> Socket::Listen(const SocketAddress& address) {
  ASSIGN_OR_RETURN(Socket result, Open(address.family()));
  KeepFromForks(result.fd());
  SetOption(result.fd(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(result.fd(), address.get(), address.length) != 0 ||
      listen(result.fd(), SOMAXCONN) != 0) {
    return ErrnoError("cannot listen", errno);
  }
  return result;
}

absl::StatusOr<Socket> Socket::Connect(const SocketAddress& address, const Waiter& waiter) {
  ASSIGN_OR_RETURN(Socket result, Open(address.family()));
  KeepFromForks(result.fd());
  result.SetLinkTimeout(kDialTimeout);
  int error = connect(result.fd(), address.get(), address.length) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    RETURN_IF_ERROR(waiter.Wait(result.fd(), POLLOUT));
    error = TakeError(result.fd());
  }
  if (error != 0) return ErrnoError("cannot connect", error);
  return result;
}

absl::StatusOr<std::pair<Socket, Socket>> Socket::Pair() {
  std::array<int, 2> fds = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds.data()) != 0) {
    return ErrnoError("cannot open a socket", errno);
  }
  return std::pair(Socket(Fd(fds[0]), AF_UNIX), Socket(Fd(fds[1]), AF_UNIX));
}

Socket Socket::Adopt(Fd fd) {
  int family = AF_UNSPEC;
  socklen_t length = sizeof(family);
  getsockopt(fd.get(), SOL_SOCKET, SO_DOMAIN, &family, &length);
  return {std::move(fd), family};
}

absl::StatusOr<Socket> Socket::TryAccept() const {
  Fd accepted(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (accepted.valid()) {
    KeepFromForks(accepted.get());
    return Socket(std::move(accepted), family_);
  }
  // Any other error belongs to a caller that has already gone, not to the listener.
  absl::Status error = ErrnoError("cannot accept a connection", errno);
  if (error.code() == kExhausted) return error;
  return Socket();
}

absl::StatusOr<size_t> Socket::TrySend(std::span<const Bytes> pieces) const {
  std::array<iovec, 8> vectors;
  const size_t count = std::min(pieces.size(), vectors.size());
  for (size_t i = 0; i < count; ++i) {
    vectors[i] = {.iov_base = const_cast<std::byte*>(pieces[i].data()),
                  .iov_len = pieces[i].size()};
  }
  const msghdr message = {.msg_iov = vectors.data(), .msg_iovlen = count};
  return Moved(sendmsg(fd(), &message, MSG_NOSIGNAL));
}

absl::StatusOr<size_t> Socket::TryReceive(MutableBytes bytes) const {
  return Moved(recv(fd(), bytes.data(), bytes.size(), 0));
}

absl::Status Socket::Send(Bytes bytes, const Waiter& waiter) const {
  while (!bytes.empty()) {
    ASSIGN_OR_RETURN(const size_t sent, TrySend({&bytes, 1}));
    bytes = bytes.subspan(sent);
    if (!bytes.empty()) RETURN_IF_ERROR(waiter.Wait(fd(), POLLOUT));
  }
  return absl::OkStatus();
}

absl::Status Socket::Receive(MutableBytes bytes, const Waiter& waiter) const {
  while (!bytes.empty()) {
    ASSIGN_OR_RETURN(const size_t received, TryReceive(bytes));
    bytes = bytes.subspan(received);
    if (!bytes.empty()) RETURN_IF_ERROR(waiter.Wait(fd(), POLLIN));
  }
  return absl::OkStatus();
}

absl::Status Socket::SendFd(const Fd& fd, const Waiter& waiter) const {
  FdMessage message;
  if (fd.valid()) {
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    *rights = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int number = fd.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
    while (sendmsg(fd_.get(), &message.header, MSG_NOSIGNAL) != 1) {
      if (errno != EAGAIN) return Send(BytesOf(message.byte), waiter);
      RETURN_IF_ERROR(waiter.Wait(fd_.get(), POLLOUT));
    }
    return absl::OkStatus();
  }
  return Send(BytesOf(message.byte), waiter);
}

absl::StatusOr<Fd> Socket::ReceiveFd(const Waiter& waiter) const {
  for (;;) {
    FdMessage message;
    ASSIGN_OR_RETURN(const size_t received,
                     Moved(recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC)));
    if (received == 1) {
      int number = -1;
      const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
      if (rights != nullptr && rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
        std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
      }
      return Fd(number);
    }
    RETURN_IF_ERROR(waiter.Wait(fd(), POLLIN));
  }
}

void Socket::SetLinkTimeout(absl::Duration timeout) const {
  if (is_local()) return;
  const int64_t millis = absl::ToInt64Milliseconds(timeout);
  SetOption(fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, millis < INT_MAX ? static_cast<int>(millis) : 0);
}

bool Socket::LinkIsDown(int fd) {
  const int error = TakeError(fd);
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

void Socket::Shutdown() const { shutdown(fd(), SHUT_RDWR); }

}  // namespace stayline::net
