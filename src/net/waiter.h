// How each wait of this layer gets its deadline, and can be interrupted from another thread.

#ifndef STAYLINE_NET_WAITER_H_
#define STAYLINE_NET_WAITER_H_

#include <poll.h>

#include <functional>
#include <memory>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/fd.h"

namespace stayline::net {

// An eventfd, to wake a thread that polls.
absl::StatusOr<Fd> OpenEvent();

// Sleeps in poll(2) until a descriptor is ready or `deadline` passes; false for the latter.
bool PollUntil(std::vector<pollfd>& fds, absl::Time deadline);

// Bounds the waits of one thread by a timeout and a stop token. Every blocking call of this layer
// takes one, so that all of them can be interrupted.
class Waiter {
 public:
  // The timeout starts now.
  static absl::StatusOr<Waiter> Create(absl::Duration timeout, const std::stop_token& stop);

  // Starts the timeout again, for a transfer that has made progress.
  void Renew();

  // kAborted once stopped, kDeadline once out of time.
  absl::Status Check() const;

  // Returns when one of `fds` is ready, or with the error of Check.
  absl::Status Wait(std::vector<pollfd>& fds) const;
  absl::Status Wait(int fd, short events) const;

 private:
  Waiter(absl::Duration timeout, const std::stop_token& stop, Fd event);

  absl::Duration timeout_;
  absl::Time deadline_;
  std::stop_token stop_;
  Fd event_;  // Becomes readable on a stop.
  std::unique_ptr<std::stop_callback<std::function<void()>>> on_stop_;
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_WAITER_H_
