#include "lighthouse/server/gate.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <utility>

#include "grpcpp/server_posix.h"

#include "base/clock.h"
#include "base/status.h"

namespace stayline::lighthouse {
namespace {

// In each round. Accepting is cheap and must keep up, since the kernel's queue is not fair.
constexpr int kAcceptBatch = 128;
constexpr int kStartBatch = 2;
constexpr char kTlsHandshakeRecord = 22;
// More than any honest handshake takes.
constexpr absl::Duration kHandshakeTime = absl::Milliseconds(10);

// Strangers get less than a third of the descriptors. A started one takes three.
CallerQueue::Limits LimitsOfThisProcess() {
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  CallerQueue::Limits limits;
  limits.waiting = std::clamp<size_t>(descriptors.rlim_cur / 8, 1, limits.waiting);
  limits.started = std::clamp<size_t>(descriptors.rlim_cur / 16, 1, limits.started);
  return limits;
}

absl::StatusOr<std::vector<net::SocketAddress>> AddressesToListenOn(const net::HostPort& bind) {
  if (bind.host != "0.0.0.0" && bind.host != "::") return net::SocketAddress::ResolveAll(bind);
  // The first takes both families, unless the host is set up otherwise.
  ASSIGN_OR_RETURN(const auto v6, net::SocketAddress::Resolve({"::", bind.port}));
  ASSIGN_OR_RETURN(const auto v4, net::SocketAddress::Resolve({"0.0.0.0", bind.port}));
  return std::vector{v6, v4};
}

// The next byte, which stays in the socket.
std::optional<char> PeekByte(const net::Socket& socket) {
  char byte = 0;
  return recv(socket.fd(), &byte, 1, MSG_PEEK) == 1 ? std::optional(byte) : std::nullopt;
}

}  // namespace

Gate::Gate(ServerTls tls, const Servers& servers, Poller own, Poller relay)
    : tls_(std::move(tls)),
      servers_(servers),
      poller_(std::move(own)),
      relay_(std::move(relay)),
      queue_(LimitsOfThisProcess()) {}

absl::StatusOr<std::unique_ptr<Gate>> Gate::Open(const net::HostPort& bind, ServerTls tls,
                                                 const Servers& servers) {
  ASSIGN_OR_RETURN(Poller own, Poller::Create());
  ASSIGN_OR_RETURN(Poller relay, Poller::Create());
  std::unique_ptr<Gate> gate(new Gate(std::move(tls), servers, std::move(own), std::move(relay)));
  RETURN_IF_ERROR(gate->Listen(bind));
  gate->thread_ = std::jthread(std::bind_front(&Gate::Run, gate.get()));
  return gate;
}

absl::Status Gate::Listen(const net::HostPort& bind) {
  ASSIGN_OR_RETURN(std::vector<net::SocketAddress> addresses, AddressesToListenOn(bind));
  absl::Status failure;
  port_ = bind.port;
  for (net::SocketAddress& address : addresses) {
    address.set_port(port_);
    absl::StatusOr<net::Socket> listener = net::Socket::Listen(address);
    failure.Update(listener.status());
    if (!listener.ok()) continue;
    ASSIGN_OR_RETURN(const auto bound, net::SocketAddress::OfSocket(listener->fd()));
    port_ = bound.ToHostPort().port;
    RETURN_IF_ERROR(poller_.Add(listener->fd(), kListenerId));
    listeners_.push_back(*std::move(listener));
  }
  return listeners_.empty() ? failure : absl::OkStatus();
}

void Gate::Run(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [this] { poller_.Wake(); });
  for (absl::Time deadline = SteadyNow(); !stop.stop_requested();) {
    for (const auto& [id, closed] : poller_.Wait(deadline)) {
      const auto found = strangers_.find(id);
      if (found != strangers_.end() && (!OnEvent(id, found->second) || closed)) Drop(id);
    }
    deadline = StartSome();
    for (const net::Socket& listener : listeners_) deadline = std::min(deadline, Accept(listener));
    for (const Id id : queue_.TakeEvicted(SteadyNow())) Drop(id);
    deadline = std::min(deadline, queue_.NextDeadline(SteadyNow()));
    cpu_limit_.Enforce();
  }
  listeners_.clear();
  strangers_.clear();
}

absl::Time Gate::StartSome() {
  for (int i = 0; i < kStartBatch; ++i) {
    const std::optional<Id> id = queue_.StartNext(SteadyNow());
    if (!id.has_value()) return absl::InfiniteFuture();
    if (!Start(*id, strangers_.at(*id))) Drop(*id);
  }
  return SteadyNow();
}

absl::Time Gate::Accept(const net::Socket& listener) {
  for (int i = 0; i < kAcceptBatch; ++i) {
    absl::StatusOr<net::Socket> socket = listener.TryAccept();
    if (!socket.ok()) {
      servers_.peers.LogRefusal("a caller", socket.status().message());
      return SteadyNow() + absl::Milliseconds(100);
    }
    if (!socket->valid()) return absl::InfiniteFuture();
    const absl::StatusOr<net::SocketAddress> from = net::SocketAddress::OfPeer(socket->fd());
    const Id id = ++last_id_;
    if (!from.ok() || !poller_.Add(socket->fd(), id).ok()) continue;
    strangers_[id] = {.address = from->ToHostPort().ToString(), .socket = *std::move(socket)};
    queue_.Add(id, from->Origin(), SteadyNow());
  }
  return SteadyNow();
}

bool Gate::OnEvent(Id id, Stranger& stranger) {
  if (stranger.tunnel.has_value()) return Advance(id, stranger);
  const std::optional<char> first = PeekByte(stranger.socket);
  if (!first.has_value()) return true;
  if (*first == kTlsHandshakeRecord || !servers_.serves_plaintext) {
    queue_.MarkReady(id);
    return true;
  }
  poller_.Remove(stranger.socket.fd());
  HandOver(stranger.socket, servers_.for_strangers, {stranger.address, tls_.RefusalOfPlaintext()})
      .IgnoreError();
  return false;
}

bool Gate::Start(Id id, Stranger& stranger) {
  if (PeekByte(stranger.socket) == kTlsHandshakeRecord) {
    absl::StatusOr<ServerTls::Session> session = tls_.NewSession();
    if (!session.ok()) return false;
    stranger.tunnel.emplace(std::move(stranger.socket), *std::move(session));
    return Advance(id, stranger);
  }
  Tunnel& tunnel = stranger.tunnel.emplace(std::move(stranger.socket), std::nullopt);
  return Attach(stranger, tls_.RefusalOfPlaintext()).ok() &&
         poller_.Add(tunnel.server().fd(), id).ok() && tunnel.Pump();
}

bool Gate::Advance(Id id, Stranger& stranger) {
  Tunnel& tunnel = *stranger.tunnel;
  if (!tunnel.Pump()) return false;
  if (tunnel.server().valid() || !tunnel.tls()->established()) return true;
  const absl::Status verdict = tls_.Check(*tunnel.tls());
  if (!Attach(stranger, verdict).ok()) return false;
  if (!verdict.ok()) return poller_.Add(tunnel.server().fd(), id).ok();
  queue_.Admit(id);
  cpu_limit_.Refund(kHandshakeTime);
  poller_.Remove(tunnel.caller().fd());
  tunnel.Trust();
  relay_.Add(std::move(tunnel));
  stranger.tunnel.reset();
  return false;
}

absl::Status Gate::Attach(Stranger& stranger, const absl::Status& verdict) {
  absl::StatusOr<std::pair<net::Socket, net::Socket>> pair = net::Socket::Pair();
  absl::Status status = pair.status();
  if (status.ok()) {
    stranger.tunnel->Attach(std::move(pair->first));
    status = HandOver(pair->second, verdict.ok() ? servers_.for_admitted : servers_.for_strangers,
                      {stranger.address, verdict});
  }
  if (!status.ok()) servers_.peers.LogRefusal(stranger.address, status.message());
  return status;
}

absl::Status Gate::HandOver(const net::Socket& socket, grpc::Server& server, Peers::Peer peer) {
  const int fd = fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0);
  if (fd < 0) return ErrnoError("cannot keep a connection", errno);
  servers_.peers.Add(fd, std::move(peer));
  grpc::AddInsecureChannelFromFd(&server, fd);
  return absl::OkStatus();
}

void Gate::Drop(Id id) {
  queue_.Remove(id);
  const auto dropped = strangers_.extract(id);
  if (dropped.empty()) return;
  const Stranger& stranger = dropped.mapped();
  // A caller with another token does not accept our certificate, and so never shows its own.
  if (stranger.tunnel.has_value() && !stranger.tunnel->server().valid()) {
    servers_.peers.LogRefusal(stranger.address,
                              "the TLS handshake did not finish; the caller probably has another "
                              "token, or expects another certificate");
  }
}

}  // namespace stayline::lighthouse
