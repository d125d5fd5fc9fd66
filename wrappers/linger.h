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

#include "absl/time/time.h"

#include "base/mutex.h"
#include "net/socket.h"

namespace stayline {

// For one thread at a time, except for Add.
class Linger {
 public:
  // If the communicator has `failed` before BeginClosing, the sockets are shut down at once, and
  // nothing is waited for.
  explicit Linger(const std::stop_token& failed);

  // For each socket of the message lane.
  void Add(std::shared_ptr<const net::Socket> socket);

  // The abort that comes next is that of an orderly close.
  void BeginClosing() { on_failure_.reset(); }

  // For when the communicator is gone. Discards what comes until each peer's machine has all that
  // was sent, or the peer has closed too. Past `deadline` the kernel is left to try by itself.
  void AwaitDelivery(absl::Time deadline, const std::stop_token& cancel);

 private:
  using Sockets = std::vector<std::shared_ptr<const net::Socket>>;

  // No more are added afterwards.
  Sockets TakeSockets();

  Mutex mutex_;
  Sockets sockets_ ABSL_GUARDED_BY(mutex_);
  bool taken_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<std::stop_callback<std::function<void()>>> on_failure_;
};

}  // namespace stayline

#endif  // STAYLINE_WRAPPERS_LINGER_H_
