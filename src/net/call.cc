#include "net/call.h"

#include "base/status.h"
#include "net/contact.h"

namespace stayline::net {
namespace {

absl::StatusOr<Socket> Reach(const Contact& contact, Transport transport, const Waiter& waiter) {
  if (transport == Transport::kAuto && !contact.local_name.empty()) {
    absl::StatusOr<Socket> local =
        Socket::Connect(SocketAddress::Local(contact.local_name), waiter);
    if (local.ok()) return local;
  }
  ASSIGN_OR_RETURN(const SocketAddress address, SocketAddress::Resolve(contact.tcp));
  return Socket::Connect(address, waiter);
}

}  // namespace

absl::StatusOr<Call> Call::Place(const std::string& handle, const Purpose& purpose,
                                 Transport transport, const Waiter& waiter) {
  ASSIGN_OR_RETURN(const Contact contact, Contact::FromHandle(handle));
  const Greeting greeting = MakeGreeting(purpose, contact.secret);
  std::string address = contact.tcp.ToString();
  absl::StatusOr<Socket> socket = Reach(contact, transport, waiter);
  RETURN_IF_ERROR(
      Annotate(socket.ok() ? socket->Send(BytesOf(greeting), waiter) : socket.status(), address));
  return Call(*std::move(socket), MakeAnswer(greeting, contact.secret), std::move(address));
}

absl::StatusOr<Socket> Call::AwaitAnswer(const Waiter& waiter) && {
  Proof answer = {};
  RETURN_IF_ERROR(Annotate(socket_.Receive(MutableBytesOf(answer), waiter), address_));
  if (!SameProof(answer, expected_)) {
    return Error(kPeerLost, "some other program answers at ", address_);
  }
  return std::move(socket_);
}

}  // namespace stayline::net
