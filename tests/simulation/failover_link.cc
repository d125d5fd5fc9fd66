#include "tests/simulation/failover_link.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tests/simulation/replica.h"

namespace stayline::simulation {

FailoverLink::FailoverLink(World& world, Replica& replica, const protocol::Hello& identity)
    : world_(world),
      replica_(replica),
      hello_(protocol::PresenceHello(identity)),
      list_(world.listed.size()),
      streams_(list_.size()),
      failover_(static_cast<int>(list_.size())) {
  std::iota(list_.begin(), list_.end(), 0);
  if (world.scheduler.Chance(40)) std::ranges::reverse(list_);
}

std::optional<int> FailoverLink::address() const {
  const std::optional<int> in_use = failover_.in_use();
  return in_use.has_value() ? std::optional(list_[*in_use]) : std::nullopt;
}

void FailoverLink::Connect() {
  for (size_t i = 0; i < list_.size() && !closed_; ++i) {
    Lighthouse& lighthouse = *world_.listed[list_[i]];
    if (streams_[i] != nullptr || !lighthouse.alive()) continue;
    streams_[i] = &lighthouse.Accept(replica_);
    streams_[i]->for_presence = true;
    lighthouse.Send(*streams_[i], hello_);
  }
}

void FailoverLink::OnMessage(const Stream& stream, const protocol::Downward& message) {
  const auto found = std::ranges::find(streams_, &stream);
  if (found == streams_.end()) return;
  failover_.OnMessage(static_cast<int>(found - streams_.begin()), message);
}

void FailoverLink::OnDisconnected(const Stream& stream) {
  const auto found = std::ranges::find(streams_, &stream);
  if (found == streams_.end()) return;
  *found = nullptr;
  failover_.OnDisconnected(static_cast<int>(found - streams_.begin()));
}

bool FailoverLink::Advance() {
  if (closed_) return false;
  const std::optional<int> before = failover_.in_use();
  for (const auto& [to, beat] : failover_.Advance(world_.scheduler.time())) {
    streams_[to]->lighthouse.Send(*streams_[to], beat);
  }
  if (failover_.wake_at() != absl::InfiniteFuture()) {
    const Millis due = absl::ToUnixMillis(failover_.wake_at() + absl::Microseconds(999));
    if (std::exchange(timer_at_, due) != due) replica_.WakeAt(due);
  }
  if (failover_.in_use() == before) return false;
  world_.scheduler.Trace(hello_.replica.text, " uses lighthouse ", *address());
  if (!before.has_value()) return true;
  if (failover_.answers(*before)) {
    world_.Reach("a replica moves to a better lighthouse");
  } else {
    world_.Reach(streams_[*before] == nullptr
                     ? "a replica leaves a lighthouse that has ended its stream"
                     : "a replica leaves a lighthouse that is silent");
  }
  return true;
}

void FailoverLink::Close(Millis delay) {
  closed_ = true;
  for (Stream*& stream : streams_) {
    if (stream != nullptr) stream->lighthouse.Break(*stream, delay, 0);
    stream = nullptr;
  }
}

}  // namespace stayline::simulation
