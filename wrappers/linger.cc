#include "wrappers/linger.h"

#include <array>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/pacer.h"

namespace stayline {
namespace {

// Discards what has come, and returns whether there is nothing more to wait for.
bool Settle(const net::Socket& socket, absl::Time deadline) {
  std::array<std::byte, size_t{64} << 10> discarded;
  absl::StatusOr<size_t> received = socket.TryReceive(discarded);
  while (received.value_or(0) > 0 && SteadyNow() < deadline) {
    received = socket.TryReceive(discarded);
  }
  // The end of the stream counts as one byte.
  return !received.ok() || socket.Unacknowledged() <= 1;
}

}  // namespace

Linger::Linger(const std::stop_token& failed) {
  on_failure_.emplace(failed, [this] {
    for (const auto& socket : TakeSockets()) socket->Shutdown();
  });
}

void Linger::Add(std::shared_ptr<const net::Socket> socket) {
  const MutexLock lock(mutex_);
  if (!taken_ && !socket->is_local()) sockets_.push_back(std::move(socket));
}

void Linger::AwaitDelivery(absl::Time deadline, const std::stop_token& cancel) {
  Sockets sockets = TakeSockets();
  for (const Pacer pacer; !cancel.stop_requested(); pacer.Pause()) {
    std::erase_if(sockets, [&](const auto& socket) { return Settle(*socket, deadline); });
    if (sockets.empty()) return;
    if (SteadyNow() >= deadline) {
      LogWarning("a group is closed, though ", sockets.size(),
                 " of its peers have yet to receive all that was sent to them");
      return;
    }
  }
}

Linger::Sockets Linger::TakeSockets() {
  const MutexLock lock(mutex_);
  taken_ = true;
  return std::exchange(sockets_, {});
}

}  // namespace stayline
