#include "net/listener.h"

#include <algorithm>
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

}  // namespace

absl::StatusOr<Listener> Listener::Open(const NetworkOptions& options, BackendKind backend) {
  ASSIGN_OR_RETURN(const Transport transport, ChooseTransport(options));
  ASSIGN_OR_RETURN(const SocketAddress address, ChooseAddress(options));
  ASSIGN_OR_RETURN(Socket tcp, Socket::Listen(address));
  ASSIGN_OR_RETURN(const SocketAddress bound, SocketAddress::OfSocket(tcp.fd()));

  Listener listener;
  listener.contact_ = {
      .secret = RandomBytes(kSecretBytes), .tcp = bound.ToHostPort(), .backend = backend};
  listener.doors_.push_back(std::move(tcp));
  if (transport == Transport::kAuto) {
    listener.contact_.local_name = "stayline-" + RandomHex(kLocalNameBytes);
    ASSIGN_OR_RETURN(Socket local,
                     Socket::Listen(SocketAddress::Local(listener.contact_.local_name)));
    listener.doors_.push_back(std::move(local));
  }
  listener.handle_ = listener.contact_.ToHandle();
  return listener;
}

absl::StatusOr<Listener::Accepted> Listener::Accept(uint64_t session, const Waiter& waiter) {
  ASSIGN_OR_RETURN(std::optional<Accepted> accepted, AcceptUnless({}, session, waiter));
  return *std::move(accepted);
}

absl::StatusOr<std::optional<Listener::Accepted>> Listener::AcceptUnless(std::span<pollfd> watched,
                                                                         uint64_t session,
                                                                         const Waiter& waiter) {
  for (;;) {
    const auto match = std::ranges::find_if(callers_, [session](const Caller& caller) {
      return caller.greeted() && caller.greeting.purpose.session == session;
    });
    if (match != callers_.end()) {
      Caller caller = std::move(*match);
      callers_.erase(match);
      // If the caller has gone since it greeted, the first use of the socket will say so.
      const Proof answer = MakeAnswer(caller.greeting, contact_.secret);
      caller.socket.Send(BytesOf(answer), waiter).IgnoreError();
      return Accepted{.socket = std::move(caller.socket), .purpose = caller.greeting.purpose};
    }

    std::vector<pollfd> fds(watched.begin(), watched.end());
    for (const Caller& caller : callers_) fds.push_back({caller.socket.fd(), POLLIN});
    for (const Socket& door : doors_) fds.push_back({door.fd(), POLLIN});
    RETURN_IF_ERROR(waiter.Wait(fds));
    auto polled = fds.begin();
    for (pollfd& one : watched) one = *polled++;
    if (std::ranges::any_of(watched, &pollfd::revents)) return std::nullopt;
    callers_.remove_if([&](Caller& caller) { return (polled++)->revents != 0 && !Hear(caller); });
    RETURN_IF_ERROR(TakeNewCallers());
  }
}

absl::Status Listener::TakeNewCallers() {
  const auto silent = [](const Caller& caller) { return !caller.greeted(); };
  for (const Socket& door : doors_) {
    ASSIGN_OR_RETURN(Socket socket, door.TryAccept());
    Caller caller = {.socket = std::move(socket)};
    if (!caller.socket.valid() || !Hear(caller)) continue;
    callers_.push_back(std::move(caller));
    if (std::ranges::count_if(callers_, silent) > kMaxSilentCallers) {
      callers_.erase(std::ranges::find_if(callers_, silent));
    }
  }
  return absl::OkStatus();
}

bool Listener::Hear(Caller& caller) const {
  // A caller says nothing more until it is answered, so this one has hung up.
  if (caller.greeted()) return false;
  const absl::StatusOr<size_t> received =
      caller.socket.TryReceive(MutableBytesOf(caller.greeting).subspan(caller.received));
  if (!received.ok()) return false;
  caller.received += *received;
  return !caller.greeted() || IsGenuine(caller.greeting, contact_.secret);
}

}  // namespace stayline::net
