#include "lighthouse/server/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/clock.h"
#include "base/status.h"
#include "net/waiter.h"

namespace stayline::lighthouse {

absl::StatusOr<Poller> Poller::Create() {
  Fd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll.valid()) return ErrnoError("cannot watch sockets", errno);
  ASSIGN_OR_RETURN(Fd wake, net::OpenEvent());
  Poller poller(std::move(epoll), std::move(wake));
  RETURN_IF_ERROR(poller.Add(poller.wake_.get(), 0));
  return poller;
}

absl::Status Poller::Add(int fd, uint64_t id) const {
  epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, .data = {.u64 = id}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0) return absl::OkStatus();
  return ErrnoError("cannot watch a socket", errno);
}

void Poller::Remove(int fd) const { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::vector<Poller::Event> Poller::Wait(absl::Time deadline) const {
  const absl::Duration left =
      std::clamp(deadline - SteadyNow(), absl::ZeroDuration(), absl::Hours(1));
  const int64_t millis = absl::ToInt64Milliseconds(absl::Ceil(left, absl::Milliseconds(1)));
  std::array<epoll_event, 256> ready;
  const int count = epoll_wait(epoll_.get(), ready.data(), ready.size(), static_cast<int>(millis));
  std::vector<Event> events;
  for (int i = 0; i < count; ++i) {
    const bool closed = (ready[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    if (ready[i].data.u64 != 0) events.push_back({.id = ready[i].data.u64, .closed = closed});
  }
  return events;
}

// Each write is a change, so the count is never read.
void Poller::Wake() const { eventfd_write(wake_.get(), 1); }

}  // namespace stayline::lighthouse
