// A Baby group's parent has copies of the connections that its child makes. With those it closes
// them sooner than a dying child would, and lets their last messages through.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_SOCKETS_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_SOCKETS_H_

#include <memory>
#include <utility>
#include <vector>

#include "backends/host/link.h"
#include "base/mutex.h"
#include "net/socket.h"

namespace stayline::baby {

// Thread-safe.
class ChildSockets {
 public:
  // The copies come over `to_child`, which outlives this.
  ChildSockets(const net::Socket& to_child, host::SocketObserver on_lent)
      : to_child_(to_child), on_lent_(std::move(on_lent)) {}

  // The child has said that it has passed one.
  void Take(host::Lane lane);
  // Ends all connections for their peers, those that the child has yet to speak of too. Nothing
  // more is passed afterwards.
  void Shutdown();

 private:
  // Null if none is waiting.
  std::shared_ptr<const net::Socket> Receive() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const net::Socket& to_child_;
  const host::SocketObserver on_lent_;
  Mutex mutex_;
  std::vector<std::shared_ptr<const net::Socket>> sockets_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_SOCKETS_H_
