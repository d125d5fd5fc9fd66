#include "net/listener.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/random.h"
#include "base/status.h"
#include "net/interface.h"

namespace stayline::net {
namespace {

// No larger than they need be: each member of a quorum is sent three handles for each of its
// shards.
constexpr size_t kSecretBytes = 16;
constexpr size_t kLocalNameBytes = 6;

// Beyond this many callers that have yet to greet, the oldest is dropped.
constexpr ptrdiff_t kMaxSilentCallers = 256;
// A flood of them leaves the owner time for its other work.
constexpr int kMaxCallersAtOnce = 16;

}  // namespace

absl::StatusOr<Listener> Listener::Open(const NetworkOptions& network, BackendKind backend) {
  ASSIGN_OR_RETURN(const CallOptions options, CallOptions::Of(network));
  ASSIGN_OR_RETURN(const SocketAddress address, ChooseAddress(network));
  std::vector<Socket> doors;
  ASSIGN_OR_RETURN(doors.emplace_back(), Socket::Listen(address));
  ASSIGN_OR_RETURN(const SocketAddress bound, SocketAddress::OfSocket(doors[0].fd()));
  Contact contact = {.secret = RandomBytes(kSecretBytes),
                     .tcp = bound.ToHostPort(),
                     .backend = backend,
                     .encrypts = options.key.has_value()};
  if (options.transport == Transport::kAuto) {
    contact.local_name = "stayline-" + RandomHex(kLocalNameBytes);
    ASSIGN_OR_RETURN(doors.emplace_back(),
                     Socket::Listen(SocketAddress::Local(contact.local_name)));
  }
  return Adopt(contact.ToHandle(), options, std::move(doors));
}

absl::StatusOr<Listener> Listener::Adopt(const std::string& handle, const CallOptions& options,
                                         std::vector<Socket> sockets) {
  Listener listener;
  ASSIGN_OR_RETURN(listener.contact_, Contact::FromHandle(handle));
  listener.handle_ = handle;
  listener.options_ = options;
  listener.doors_ = std::move(sockets);
  return listener;
}

absl::StatusOr<Listener> Listener::Duplicate() const {
  std::vector<Socket> copies;
  for (const Socket& door : doors_) {
    Fd copy(fcntl(door.fd(), F_DUPFD_CLOEXEC, 0));
    if (!copy.valid()) return ErrnoError("cannot duplicate a socket", errno);
    copies.push_back(Socket::Adopt(std::move(copy)));
  }
  return Adopt(handle_, options_, std::move(copies));
}

absl::StatusOr<Listener::Accepted> Listener::Accept(uint64_t session, const Waiter& waiter) {
  for (;;) {
    std::optional<Accepted> accepted =
        TryAccept([session](const Purpose& purpose) { return purpose.session == session; });
    if (accepted.has_value()) return *std::move(accepted);
    std::vector<pollfd> fds;
    AddInterests(fds);
    RETURN_IF_ERROR(waiter.Wait(fds));
    RETURN_IF_ERROR(Advance());
  }
}

void Listener::AddInterests(std::vector<pollfd>& fds) const {
  for (const Caller& caller : callers_) fds.push_back({caller.socket.fd(), POLLIN});
  for (const Socket& door : doors_) fds.push_back({door.fd(), POLLIN});
}

absl::Status Listener::Advance() {
  callers_.remove_if([this](Caller& caller) { return !Hear(caller); });
  for (const Socket& door : doors_) RETURN_IF_ERROR(TakeNewCallers(door));
  return absl::OkStatus();
}

std::optional<Listener::Accepted> Listener::TryAccept(
    absl::FunctionRef<bool(const Purpose&)> wanted) {
  const auto match = std::ranges::find_if(callers_, [wanted](const Caller& caller) {
    return caller.greeted() && wanted(caller.greeting.purpose);
  });
  if (match == callers_.end()) return std::nullopt;
  Caller caller = std::move(*match);
  callers_.erase(match);
  // If the caller has gone since it greeted, the first use of the socket will say so.
  const Proof answer = MakeAnswer(caller.greeting, contact_.secret);
  const Bytes bytes = BytesOf(answer);
  caller.socket.TrySend({&bytes, 1}).IgnoreError();
  return Accepted{.socket = std::move(caller.socket), .purpose = caller.greeting.purpose};
}

absl::Status Listener::TakeNewCallers(const Socket& door) {
  const auto silent = [](const Caller& caller) { return !caller.greeted(); };
  for (int taken = 0; taken < kMaxCallersAtOnce; ++taken) {
    Caller caller;
    ASSIGN_OR_RETURN(caller.socket, door.TryAccept());
    if (!caller.socket.valid()) break;
    if (options_.key.has_value() && !door.is_local()) {
      RETURN_IF_ERROR(caller.socket.Encrypt(TlsSession::Role::kServer,
                                            TlsKeyFor(*options_.key, contact_.secret)));
    }
    if (!Hear(caller)) continue;
    callers_.push_back(std::move(caller));
    if (std::ranges::count_if(callers_, silent) > kMaxSilentCallers) {
      callers_.erase(std::ranges::find_if(callers_, silent));
    }
  }
  return absl::OkStatus();
}

bool Listener::Hear(Caller& caller) const {
  const absl::StatusOr<bool> secured = caller.socket.TryHandshake();
  if (!secured.value_or(false)) return secured.ok();
  if (caller.greeted()) {
    // A caller says nothing more until it is answered, so all that can come is its hanging up.
    char next = 0;
    return caller.socket.TryReceive(MutableBytesOf(next)).value_or(1) == 0;
  }
  const absl::StatusOr<size_t> received =
      caller.socket.TryReceive(MutableBytesOf(caller.greeting).subspan(caller.received));
  if (!received.ok()) return false;
  caller.received += *received;
  return !caller.greeted() || IsGenuine(caller.greeting, contact_.secret);
}

}  // namespace stayline::net
