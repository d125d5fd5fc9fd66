#include "net/socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/status.h"
#include "net/forks.h"
#include "net/link_error.h"

namespace stayline::net {
namespace {

// A silent TCP peer is probed after this long, and given up after this many lost probes. A peer
// that is merely busy passes, since its kernel answers.
constexpr int kKeepAliveSeconds = 1;
constexpr int kKeepAliveProbes = 12;
// Time for three attempts to connect.
constexpr absl::Duration kDialTimeout = absl::Seconds(5);

tcp_info InfoOf(int fd) {
  tcp_info info = {};
  socklen_t length = sizeof(info);
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length);
  return info;
}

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
  return TransferError(errno);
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
  link_ = std::make_unique<Link>();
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
  ASSIGN_OR_RETURN(Socket result, BeginConnect(address));
  for (;;) {
    ASSIGN_OR_RETURN(const bool connected, result.TryConnect());
    if (connected) return result;
    RETURN_IF_ERROR(waiter.Wait(result.fd(), POLLOUT));
  }
}

absl::StatusOr<Socket> Socket::BeginConnect(const SocketAddress& address) {
  ASSIGN_OR_RETURN(Socket result, Open(address.family()));
  KeepFromForks(result.fd());
  result.SetLinkTimeout(kDialTimeout);
  if (connect(result.fd(), address.get(), address.length) != 0 && errno != EINPROGRESS) {
    return ErrnoError("cannot connect", errno);
  }
  return result;
}

absl::StatusOr<bool> Socket::TryConnect() const {
  pollfd writable = {.fd = fd(), .events = POLLOUT};
  if (poll(&writable, 1, 0) <= 0) return false;
  if (const int error = TakeError(fd()); error != 0) return ErrnoError("cannot connect", error);
  return true;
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

absl::Status Socket::Encrypt(TlsSession::Role role, const Key& key) {
  ASSIGN_OR_RETURN(tls_, TlsSession::Create(fd(), role, key));
  return absl::OkStatus();
}

absl::StatusOr<bool> Socket::TryHandshake() const {
  if (tls_ == nullptr) return true;
  return tls_->TryHandshake();
}

absl::StatusOr<size_t> Socket::TrySend(std::span<const Bytes> pieces) const {
  if (tls_ != nullptr) return Transfer([&] { return tls_->TrySend(pieces); });
  std::array<iovec, 8> vectors;
  const size_t count = std::min(pieces.size(), vectors.size());
  for (size_t i = 0; i < count; ++i) {
    vectors[i] = {.iov_base = const_cast<std::byte*>(pieces[i].data()),
                  .iov_len = pieces[i].size()};
  }
  const msghdr message = {.msg_iov = vectors.data(), .msg_iovlen = count};
  return Transfer([&] { return Moved(sendmsg(fd(), &message, MSG_NOSIGNAL)); });
}

absl::StatusOr<size_t> Socket::TryReceive(MutableBytes bytes) const {
  return Transfer([&] {
    return tls_ != nullptr ? tls_->TryReceive(bytes)
                           : Moved(recv(fd(), bytes.data(), bytes.size(), 0));
  });
}

absl::StatusOr<size_t> Socket::Transfer(absl::FunctionRef<absl::StatusOr<size_t>()> call) const {
  if (link_ == nullptr) return call();
  const MutexLock lock(link_->mutex);
  absl::StatusOr<size_t> moved = call();
  link_->down |= IsLinkError(moved.status());
  return moved;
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
  for (;;) {
    ASSIGN_OR_RETURN(const bool sent, TrySendFd(fd));
    if (sent) return absl::OkStatus();
    RETURN_IF_ERROR(waiter.Wait(fd_.get(), POLLOUT));
  }
}

absl::StatusOr<Fd> Socket::ReceiveFd(const Waiter& waiter) const {
  for (;;) {
    ASSIGN_OR_RETURN(std::optional<Fd> received, TryReceiveFd());
    if (received.has_value()) return *std::move(received);
    RETURN_IF_ERROR(waiter.Wait(fd(), POLLIN));
  }
}

absl::StatusOr<bool> Socket::TrySendFd(const Fd& fd) const {
  FdMessage message;
  if (fd.valid()) {
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    *rights = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int number = fd.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
    if (sendmsg(fd_.get(), &message.header, MSG_NOSIGNAL) == 1) return true;
    if (errno == EAGAIN) return false;
  }
  const Bytes alone = BytesOf(message.byte);
  ASSIGN_OR_RETURN(const size_t sent, TrySend({&alone, 1}));
  return sent == 1;
}

absl::StatusOr<std::optional<Fd>> Socket::TryReceiveFd() const {
  FdMessage message;
  ASSIGN_OR_RETURN(const size_t received, Moved(recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC)));
  if (received == 0) return std::nullopt;
  int number = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
  }
  return Fd(number);
}

void Socket::SetLinkTimeout(absl::Duration timeout) const {
  if (is_local()) return;
  const int64_t millis = absl::ToInt64Milliseconds(timeout);
  SetOption(fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, millis < INT_MAX ? static_cast<int>(millis) : 0);
}

bool Socket::LinkIsDown() const {
  if (link_ == nullptr) return false;
  const MutexLock lock(link_->mutex);
  link_->down |= IsLinkError(TakeError(fd()));
  return link_->down;
}

bool Socket::IsRetransmitting() const { return !is_local() && InfoOf(fd()).tcpi_retransmits > 0; }

size_t Socket::Unacknowledged() const {
  int bytes = 0;
  return !is_local() && ioctl(fd(), SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

uint32_t Socket::RoundTripMicros() const {
  const uint32_t micros = is_local() ? 0 : InfoOf(fd()).tcpi_min_rtt;
  return micros == UINT32_MAX ? 0 : micros;
}

void Socket::Shutdown() const { shutdown(fd(), SHUT_RDWR); }

void Socket::ShutdownWrites() const { shutdown(fd(), SHUT_WR); }

}  // namespace stayline::net
