#include "net/waiter.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "base/clock.h"
#include "base/status.h"

namespace stayline::net {

absl::StatusOr<Fd> OpenEvent() {
  Fd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) return ErrnoError("eventfd", errno);
  return event;
}

bool PollUntil(std::vector<pollfd>& fds, absl::Time deadline) {
  for (;;) {
    const absl::Duration left = std::max(deadline - SteadyNow(), absl::ZeroDuration());
    const timespec timeout = absl::ToTimespec(std::min(left, absl::Hours(24)));
    if (ppoll(fds.data(), fds.size(), &timeout, nullptr) > 0) return true;
    if (left == absl::ZeroDuration()) return false;
  }
}

absl::StatusOr<Waiter> Waiter::Create(absl::Duration timeout, const std::stop_token& stop) {
  ASSIGN_OR_RETURN(Fd event, OpenEvent());
  return Waiter(timeout, stop, std::move(event));
}

Waiter::Waiter(absl::Duration timeout, const std::stop_token& stop, Fd event)
    : timeout_(timeout),
      deadline_(SteadyNow() + timeout),
      stop_(stop),
      event_(std::move(event)),
      on_stop_(std::make_unique<std::stop_callback<std::function<void()>>>(
          stop, [fd = event_.get()] { eventfd_write(fd, 1); })) {}

void Waiter::Renew() { deadline_ = SteadyNow() + timeout_; }

absl::Status Waiter::Check() const {
  if (stop_.stop_requested()) return Error(kAborted, "aborted");
  if (SteadyNow() >= deadline_) {
    return Error(kDeadline, "timed out after ", absl::FormatDuration(timeout_));
  }
  return absl::OkStatus();
}

absl::Status Waiter::Wait(std::vector<pollfd>& fds) const {
  fds.push_back({.fd = event_.get(), .events = POLLIN});
  PollUntil(fds, deadline_);
  fds.pop_back();
  return Check();
}

absl::Status Waiter::Wait(int fd, short events) const {
  std::vector<pollfd> fds = {{.fd = fd, .events = events}};
  return Wait(fds);
}

}  // namespace stayline::net
