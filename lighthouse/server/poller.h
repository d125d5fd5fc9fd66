// Lets one thread of the Gate's wait for thousands of sockets, with epoll.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_POLLER_H_
#define STAYLINE_LIGHTHOUSE_SERVER_POLLER_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/fd.h"

namespace stayline::lighthouse {

// It reports changes, not states: after an event, use the socket until it would block.
class Poller {
 public:
  struct Event {
    uint64_t id;
    bool closed;  // By the other end.
  };

  static absl::StatusOr<Poller> Create();

  // `id` is not 0. What the socket is ready for now counts as a change.
  absl::Status Add(int fd, uint64_t id) const;
  void Remove(int fd) const;

  // `deadline` is on SteadyNow's clock.
  std::vector<Event> Wait(absl::Time deadline) const;
  // Ends the Wait in progress, or the next. Any thread may call it.
  void Wake() const;

 private:
  Poller(Fd epoll, Fd wake) : epoll_(std::move(epoll)), wake_(std::move(wake)) {}

  Fd epoll_;
  Fd wake_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_POLLER_H_
