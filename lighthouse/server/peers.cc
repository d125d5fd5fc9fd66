#include "lighthouse/server/peers.h"

#include <utility>

#include "base/clock.h"
#include "base/log.h"

namespace stayline::lighthouse {

void Peers::Add(int fd, Peer peer) {
  const MutexLock lock(mutex_);
  peers_[absl::StrCat("fd:", fd)] = std::move(peer);
}

Peers::Peer Peers::Find(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = peers_.find(name);
  return found == peers_.end() ? Peer{.address = name} : found->second;
}

void Peers::LogRefusal(absl::string_view address, absl::string_view why) {
  {
    const MutexLock lock(mutex_);
    if (SteadyNow() < logged_at_ + absl::Seconds(10)) return;
    logged_at_ = SteadyNow();
  }
  LogWarning("refused ", address, ": ", why);
}

}  // namespace stayline::lighthouse
