// The answering half of the handshake in handshake.h. For one thread at a time.

#ifndef STAYLINE_NET_LISTENER_H_
#define STAYLINE_NET_LISTENER_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "net/contact.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "net/waiter.h"
#include "stayline/backend_options.h"

namespace stayline::net {

// The far end of a handle. It has no thread: calls wait in the kernel until somebody accepts.
//
// A genuine call that nobody wants yet is kept until its caller hangs up, since that peer may be
// one quorum ahead. Garbage is dropped, and silence holds up nobody.
class Listener {
 public:
  struct Accepted {
    Socket socket;
    Purpose purpose;
  };

  // `backend` is only for the handle to tell.
  static absl::StatusOr<Listener> Open(const NetworkOptions& network,
                                       BackendKind backend = BackendKind::kHost);
  // Takes the calls of another listener, perhaps in another process, from copies of its sockets().
  static absl::StatusOr<Listener> Adopt(const std::string& handle, const CallOptions& options,
                                        std::vector<Socket> sockets);
  absl::StatusOr<Listener> Duplicate() const;

  const std::string& handle() const { return handle_; }
  const HostPort& address() const { return contact_.tcp; }
  // For the calls that its owner makes.
  const CallOptions& options() const { return options_; }
  const std::vector<Socket>& sockets() const { return doors_; }

  // Answers the next call for `session`.
  absl::StatusOr<Accepted> Accept(uint64_t session, const Waiter& waiter);

  // The same for an owner that polls. Call Advance when one of the interests is ready.
  void AddInterests(std::vector<pollfd>& fds) const;
  absl::Status Advance();
  std::optional<Accepted> TryAccept(absl::FunctionRef<bool(const Purpose&)> wanted);

 private:
  struct Caller {
    Socket socket;
    Greeting greeting = {};
    size_t received = 0;

    bool greeted() const { return received == sizeof(Greeting); }
  };

  Listener() = default;

  absl::Status TakeNewCallers(const Socket& door);
  // Reads what `caller` has sent, and returns whether it is worth keeping.
  bool Hear(Caller& caller) const;

  Contact contact_;
  std::string handle_;
  CallOptions options_;
  std::vector<Socket> doors_;
  std::list<Caller> callers_;  // Oldest first.
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_LISTENER_H_
