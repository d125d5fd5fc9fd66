// Sees to it that messages arrive after their sender has closed its group.
//
// A send ends when its bytes are in the channel. Shared memory and Unix sockets keep them for the
// receiver. TCP may still have them in the sender's kernel, and drops them if the socket is closed
// with bytes unread, or if more come afterwards. So those sockets outlive their communicator.

#ifndef STAYLINE_WRAPPERS_LINGER_H_
#define STAYLINE_WRAPPERS_LINGER_H_

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "backends/host/connector.h"
#include "net/socket.h"

namespace stayline {

// For one thread at a time.
class Linger {
 public:
  // Shares the TCP sockets of the message lane. If the communicator fails before BeginClosing, they
  // are shut down at once, and nothing is waited for.
  static absl::StatusOr<std::unique_ptr<Linger>> Open(const host::Connections& connections);

  Linger(std::vector<net::Socket> sockets, std::stop_token failed);

  // The abort that comes next is that of an orderly close.
  void BeginClosing();

  // For when the communicator is gone. Discards what comes until each peer's machine has all that
  // was sent, or the peer has closed too. Past `deadline` the kernel is left to try by itself.
  void AwaitDelivery(absl::Time deadline, const std::stop_token& cancel);

 private:
  std::vector<net::Socket> sockets_;
  const std::stop_token failed_;
  std::optional<std::stop_callback<std::function<void()>>> on_failure_;
};

}  // namespace stayline

#endif  // STAYLINE_WRAPPERS_LINGER_H_
