#include "net/call.h"

#include "base/status.h"
#include "net/contact.h"

namespace stayline::net {
namespace {

absl::StatusOr<Socket> Reach(const Contact& contact, const CallOptions& options) {
  if (options.transport == Transport::kAuto && !contact.local_name.empty()) {
    absl::StatusOr<Socket> local = Socket::BeginConnect(SocketAddress::Local(contact.local_name));
    if (local.ok()) return local;
  }
  ASSIGN_OR_RETURN(const SocketAddress address, SocketAddress::Resolve(contact.tcp));
  ASSIGN_OR_RETURN(Socket socket, Socket::BeginConnect(address));
  if (options.key.has_value()) {
    RETURN_IF_ERROR(
        socket.Encrypt(TlsSession::Role::kClient, TlsKeyFor(*options.key, contact.secret)));
  }
  return socket;
}

}  // namespace

absl::StatusOr<Call> Call::Begin(const std::string& handle, const Purpose& purpose,
                                 const CallOptions& options) {
  ASSIGN_OR_RETURN(const Contact contact, Contact::FromHandle(handle));
  Call call;
  call.address_ = contact.tcp.ToString();
  RETURN_IF_ERROR(Annotate(contact.CheckEncrypts(options.key.has_value()), call.address_));
  absl::StatusOr<Socket> socket = Reach(contact, options);
  RETURN_IF_ERROR(Annotate(socket.status(), call.address_));
  call.socket_ = *std::move(socket);
  call.greeting_ = MakeGreeting(purpose, contact.secret);
  call.expected_ = MakeAnswer(call.greeting_, contact.secret);
  return call;
}

absl::StatusOr<Socket> Call::Make(const std::string& handle, const Purpose& purpose,
                                  const CallOptions& options, const Waiter& waiter) {
  ASSIGN_OR_RETURN(Call call, Begin(handle, purpose, options));
  for (;;) {
    ASSIGN_OR_RETURN(const bool answered, call.Advance());
    if (answered) return std::move(call).TakeSocket();
    const pollfd interest = call.interest();
    RETURN_IF_ERROR(Annotate(waiter.Wait(interest.fd, interest.events), call.address_));
  }
}

absl::StatusOr<bool> Call::Advance() {
  absl::StatusOr<bool> answered = Step();
  RETURN_IF_ERROR(Annotate(answered.status(), address_));
  return answered;
}

pollfd Call::interest() const {
  return {.fd = socket_.fd(), .events = static_cast<short>(connected() ? POLLIN : POLLOUT)};
}

absl::StatusOr<bool> Call::Step() {
  if (stage_ == Stage::kConnecting) {
    ASSIGN_OR_RETURN(const bool connected, socket_.TryConnect());
    if (!connected) return false;
    stage_ = Stage::kHandshaking;
  }
  if (stage_ == Stage::kHandshaking) {
    ASSIGN_OR_RETURN(const bool secured, socket_.TryHandshake());
    if (!secured) return false;
    const Bytes greeting = BytesOf(greeting_);
    ASSIGN_OR_RETURN(const size_t sent, socket_.TrySend({&greeting, 1}));
    if (sent < greeting.size()) return Error(kExhausted, "a new socket has no room");
    stage_ = Stage::kGreeted;
  }
  ASSIGN_OR_RETURN(const size_t received,
                   socket_.TryReceive(MutableBytesOf(answer_).subspan(received_)));
  received_ += received;
  if (received_ < sizeof(answer_)) return false;
  if (!SameProof(answer_, expected_)) return Error(kPeerLost, "some other program answers there");
  return true;
}

}  // namespace stayline::net
