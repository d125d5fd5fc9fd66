// The caller's half of the handshake in handshake.h. For one thread.

#ifndef STAYLINE_NET_CALL_H_
#define STAYLINE_NET_CALL_H_

#include <string>
#include <utility>

#include "absl/status/statusor.h"

#include "net/handshake.h"
#include "net/socket.h"
#include "net/waiter.h"
#include "stayline/backend_options.h"

namespace stayline::net {

// An outgoing connection to a Listener. It is made in two halves, so that a process can call all of
// its peers before it waits for any.
class Call {
 public:
  // Connects and sends the greeting: over a Unix socket if both sides allow it and that turns out
  // to work, otherwise over TCP.
  static absl::StatusOr<Call> Place(const std::string& handle, const Purpose& purpose,
                                    Transport transport, const Waiter& waiter);

  // Waits until the listener has accepted the call and proved who it is.
  absl::StatusOr<Socket> AwaitAnswer(const Waiter& waiter) &&;

  // Ready once the other end has gone. AwaitAnswer then says at once whether it answered first.
  pollfd HangUp() const { return {.fd = socket_.fd(), .events = POLLRDHUP}; }

 private:
  Call(Socket socket, const Proof& expected, std::string address)
      : socket_(std::move(socket)), expected_(expected), address_(std::move(address)) {}

  Socket socket_;
  Proof expected_;
  std::string address_;  // For errors.
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_CALL_H_
