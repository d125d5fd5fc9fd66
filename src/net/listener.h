// The answering half of the handshake in handshake.h. For one thread at a time.

#ifndef STAYLINE_NET_LISTENER_H_
#define STAYLINE_NET_LISTENER_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "net/contact.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "net/waiter.h"
#include "stayline/backend_options.h"

namespace stayline::net {

// The far end of a handle. It has no thread: calls wait in the kernel until somebody accepts.
class Listener {
 public:
  struct Accepted {
    Socket socket;
    Purpose purpose;
  };

  // `backend` is only for the handle to tell.
  static absl::StatusOr<Listener> Open(const NetworkOptions& options,
                                       BackendKind backend = BackendKind::kHost);

  const std::string& handle() const { return handle_; }
  const HostPort& address() const { return contact_.tcp; }
  Transport transport() const {
    return contact_.local_name.empty() ? Transport::kTcp : Transport::kAuto;
  }

  // Answers the next genuine call for `session`. A call for another session is kept until its
  // caller hangs up, since that peer may be one quorum ahead. Garbage is dropped, and silence holds
  // up nobody. One thread at a time.
  absl::StatusOr<Accepted> Accept(uint64_t session, const Waiter& waiter);
  // The same, but returns nothing if one of `watched` is ready first. Their revents say which.
  absl::StatusOr<std::optional<Accepted>> AcceptUnless(std::span<pollfd> watched, uint64_t session,
                                                       const Waiter& waiter);

 private:
  struct Caller {
    Socket socket;
    Greeting greeting = {};
    size_t received = 0;

    bool greeted() const { return received == sizeof(Greeting); }
  };

  Listener() = default;

  absl::Status TakeNewCallers();
  // Reads what `caller` has sent, and returns whether it is worth keeping.
  bool Hear(Caller& caller) const;

  Contact contact_;
  std::string handle_;
  std::vector<Socket> doors_;
  std::list<Caller> callers_;  // Oldest first.
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_LISTENER_H_
