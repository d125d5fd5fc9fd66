#include "manager/link_watch.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "net/waiter.h"

namespace stayline {

absl::Status LinkWatch::Start(const host::HostCommunicator::Sockets& links, absl::Duration timeout,
                              std::function<void(Rank)> on_down) {
  host::HostCommunicator::Sockets remote = links;
  std::erase_if(remote, [](const auto& link) { return link.second->is_local(); });
  if (remote.empty()) return absl::OkStatus();
  for (const auto& [rank, socket] : remote) socket->SetLinkTimeout(timeout);

  ASSIGN_OR_RETURN(net::Waiter waiter,
                   net::Waiter::Create(absl::InfiniteDuration(), stop_.get_token()));
  thread_ = std::thread([remote, waiter = std::move(waiter), on_down = std::move(on_down)] {
    std::vector<pollfd> fds;  // With no events asked for, poll reports only a broken socket.
    for (const auto& [rank, socket] : remote) fds.push_back({socket->fd()});
    while (waiter.Wait(fds).ok()) {
      for (size_t i = 0; const auto& [rank, socket] : remote) {
        pollfd& polled = fds[i++];
        if (polled.revents == 0) continue;
        polled.fd = -1;
        if (socket->LinkIsDown()) return on_down(rank);
      }
    }
  });
  return absl::OkStatus();
}

LinkWatch::~LinkWatch() {
  stop_.request_stop();
  if (thread_.joinable()) thread_.join();
}

}  // namespace stayline
