#include "lighthouse/server/relay.h"

#include <cstdint>
#include <unordered_map>
#include <utility>

namespace stayline::lighthouse {

Relay::Relay(Poller poller)
    : poller_(std::move(poller)), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Relay::Add(Tunnel tunnel) {
  const MutexLock lock(mutex_);
  added_.push_back(std::move(tunnel));
  poller_.Wake();
}

std::vector<Tunnel> Relay::TakeAdded() {
  const MutexLock lock(mutex_);
  return std::exchange(added_, {});
}

void Relay::Run(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [this] { poller_.Wake(); });
  std::unordered_map<uint64_t, Tunnel> tunnels;
  for (uint64_t last_id = 0; !stop.stop_requested();) {
    for (const auto& [id, closed] : poller_.Wait(absl::InfiniteFuture())) {
      const auto found = tunnels.find(id);
      if (found != tunnels.end() && (!found->second.Pump() || closed)) tunnels.erase(found);
    }
    for (Tunnel& tunnel : TakeAdded()) {
      const uint64_t id = ++last_id;
      if (poller_.Add(tunnel.caller().fd(), id).ok() &&
          poller_.Add(tunnel.server().fd(), id).ok()) {
        tunnels.emplace(id, std::move(tunnel));
      }
    }
  }
  // gRPC has said goodbye.
  for (auto& [id, tunnel] : tunnels) tunnel.Pump();
}

}  // namespace stayline::lighthouse
