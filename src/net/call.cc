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
  absl::StatusOr<Socket> socket = Socket::Connect(address, waiter);
  RETURN_IF_ERROR(Annotate(socket.status(), contact.tcp.ToString()));
  return socket;
}

}  // namespace

absl::StatusOr<Call> Call::Place(const std::string& handle, const Purpose& purpose,
                                 Transport transport, const Waiter& waiter) {
  ASSIGN_OR_RETURN(const Contact contact, Contact::FromHandle(handle));
  ASSIGN_OR_RETURN(Socket socket, Reach(contact, transport, waiter));
  const Greeting greeting = MakeGreeting(purpose, contact.secret);
  RETURN_IF_ERROR(socket.Send(BytesOf(greeting), waiter));
  return Call(std::move(socket), MakeAnswer(greeting, contact.secret));
}

absl::StatusOr<Socket> Call::AwaitAnswer(const Waiter& waiter) && {
  Proof answer = {};
  RETURN_IF_ERROR(socket_.Receive(MutableBytesOf(answer), waiter));
  if (!SameProof(answer, expected_)) {
    return Error(kPeerLost, "some other program answers at its address");
  }
  return std::move(socket_);
}

}  // namespace stayline::net
