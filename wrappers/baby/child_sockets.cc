#include "wrappers/baby/child_sockets.h"

#include <optional>

namespace stayline::baby {

void ChildSockets::Take(host::Lane lane) {
  std::shared_ptr<const net::Socket> socket;
  {
    const MutexLock lock(mutex_);
    socket = Receive();
  }
  if (socket != nullptr && socket->valid()) on_lent_(lane, socket);
}

void ChildSockets::Shutdown() {
  const MutexLock lock(mutex_);
  to_child_.Shutdown();
  while (Receive() != nullptr) {
  }
  for (const auto& socket : std::exchange(sockets_, {})) socket->ShutdownWrites();
}

std::shared_ptr<const net::Socket> ChildSockets::Receive() {
  std::optional<Fd> passed = to_child_.TryReceiveFd().value_or(std::nullopt);
  if (!passed.has_value()) return nullptr;
  return sockets_.emplace_back(
      std::make_shared<const net::Socket>(net::Socket::Adopt(*std::move(passed))));
}

}  // namespace stayline::baby
