#include "manager/link_watch.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"
#include "net/waiter.h"

namespace stayline {

absl::Status LinkWatch::Start(const host::PeerSockets& links, absl::Duration timeout,
                              std::function<void(Rank)> on_down) {
  std::vector<pollfd> fds;  // By rank. With no events asked for, poll reports only a broken socket.
  for (const host::PeerSocket& link : links) {
    const bool remote = link.socket.valid() && !link.socket.is_local();
    if (remote) link.socket.SetLinkTimeout(timeout);
    fds.push_back({remote ? link.socket.fd() : -1});
  }
  if (std::ranges::count(fds, -1, &pollfd::fd) == std::ssize(fds)) return absl::OkStatus();

  ASSIGN_OR_RETURN(net::Waiter waiter,
                   net::Waiter::Create(absl::InfiniteDuration(), stop_.get_token()));
  thread_ = std::thread([fds, waiter = std::move(waiter), on_down = std::move(on_down)]() mutable {
    while (waiter.Wait(fds).ok()) {
      for (int rank = 0; rank < std::ssize(fds); ++rank) {
        if (fds[rank].revents == 0) continue;
        if (net::Socket::LinkIsDown(std::exchange(fds[rank].fd, -1))) return on_down(Rank(rank));
      }
    }
  });
  return absl::OkStatus();
}

void LinkWatch::Stop() {
  stop_.request_stop();
  if (thread_.joinable()) thread_.join();
}

}  // namespace stayline
