#include "wrappers/linger.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <array>
#include <cerrno>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/pacer.h"
#include "base/status.h"

namespace stayline {
namespace {

// Discards what has come, and returns whether there is nothing more to wait for.
bool Settle(const net::Socket& socket, absl::Time deadline) {
  std::array<std::byte, size_t{64} << 10> discarded;
  absl::StatusOr<size_t> received = socket.TryReceive(discarded);
  while (received.value_or(0) > 0 && SteadyNow() < deadline) {
    received = socket.TryReceive(discarded);
  }
  int unacknowledged = 0;
  // The end of the stream counts as one byte.
  return !received.ok() || ioctl(socket.fd(), SIOCOUTQ, &unacknowledged) != 0 ||
         unacknowledged <= 1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Linger>> Linger::Open(const host::Connections& connections) {
  std::vector<net::Socket> sockets;
  for (const Rank peer : connections.comm_state->roster().peers()) {
    const net::Socket& socket = connections.lanes[host::kMessageLane][peer].socket;
    if (socket.is_local()) continue;
    Fd shared(fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0));
    if (!shared.valid()) return ErrnoError("cannot duplicate a socket", errno);
    sockets.push_back(net::Socket::Adopt(std::move(shared)));
  }
  return std::make_unique<Linger>(std::move(sockets), connections.comm_state->failed());
}

Linger::Linger(std::vector<net::Socket> sockets, std::stop_token failed)
    : sockets_(std::move(sockets)), failed_(std::move(failed)) {
  on_failure_.emplace(failed_, [this] {
    for (const net::Socket& socket : sockets_) socket.Shutdown();
  });
}

void Linger::BeginClosing() {
  on_failure_.reset();
  if (failed_.stop_requested()) sockets_.clear();
}

void Linger::AwaitDelivery(absl::Time deadline, const std::stop_token& cancel) {
  for (const Pacer pacer; !cancel.stop_requested(); pacer.Pause()) {
    std::erase_if(sockets_, [&](const net::Socket& socket) { return Settle(socket, deadline); });
    if (sockets_.empty()) return;
    if (SteadyNow() >= deadline) {
      LogWarning("a group is closed, though ", sockets_.size(),
                 " of its peers have yet to receive all that was sent to them");
      return;
    }
  }
}

}  // namespace stayline
