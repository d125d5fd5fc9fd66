#include "shards/transport.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "protocol/messages.h"

namespace stayline::shards {

ShardTransport::ShardTransport(Connections connections)
    : sockets_(std::move(connections.sockets)),
      heartbeat_interval_(connections.heartbeat_interval),
      wake_(std::move(connections.wake)),
      inboxes_(sockets_.size()),
      outboxes_(sockets_.size()) {}

void ShardTransport::Start(Observer& observer) {
  if (sockets_.empty()) return;
  thread_ = std::jthread([this, &observer](const std::stop_token& stop) { Run(observer, stop); });
}

void ShardTransport::Stop() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  eventfd_write(wake_.get(), 1);
  thread_.join();
  for (const net::Socket& socket : sockets_) socket.Shutdown();
}

void ShardTransport::SendToAll(const std::string& message) {
  const auto length = static_cast<uint32_t>(message.size());
  const MutexLock lock(mutex_);
  for (size_t peer = 0; peer < size(); ++peer) {
    outboxes_[peer].append(reinterpret_cast<const char*>(&length), sizeof(length)).append(message);
    Write(peer);
    if (!outboxes_[peer].empty()) eventfd_write(wake_.get(), 1);
  }
}

void ShardTransport::Write(size_t peer) {
  std::string& outbox = outboxes_[peer];
  if (outbox.empty()) return;
  const Bytes bytes = BytesOf(outbox);
  // A failure shows when the connection is read, after the far end's last words.
  outbox.erase(0, sockets_[peer].TrySend({&bytes, 1}).value_or(outbox.size()));
}

void ShardTransport::Run(Observer& observer, const std::stop_token& stop) {
  for (absl::Time beat_at = SteadyNow(); !stop.stop_requested();) {
    std::vector<pollfd> fds;
    {
      const MutexLock lock(mutex_);
      for (size_t peer = 0; peer < size(); ++peer) {
        Write(peer);
        fds.push_back({inboxes_[peer].lost ? -1 : sockets_[peer].fd(),
                       static_cast<short>(outboxes_[peer].empty() ? POLLIN : POLLIN | POLLOUT)});
      }
    }
    fds.push_back({wake_.get(), POLLIN});
    const bool buffered = std::ranges::any_of(inboxes_, &Inbox::buffered);
    net::PollUntil(fds, buffered ? absl::InfinitePast() : beat_at);
    if (eventfd_t count = 0; fds.back().revents != 0) eventfd_read(wake_.get(), &count);

    // Silence is counted in this thread's own beats, so a pause of the whole machine is excused.
    const bool beat = SteadyNow() >= beat_at;
    if (beat) {
      beat_at = SteadyNow() + heartbeat_interval_;
      observer.OnHeartbeatDue();
    }
    for (size_t peer = 0; peer < size(); ++peer) Hear(peer, fds[peer].revents != 0, beat, observer);
  }
}

void ShardTransport::Hear(size_t peer, bool polled, bool beat, Observer& observer) {
  Inbox& inbox = inboxes_[peer];
  if (inbox.lost) return;
  const bool readable = std::exchange(inbox.buffered, false) || polled;
  absl::Status status = readable ? Read(peer, observer) : absl::OkStatus();
  if (beat && ++inbox.silent_beats > protocol::kHeartbeatsPerTimeout) {
    status.Update(
        Error(kPeerLost, "no heartbeat for ",
              absl::FormatDuration(protocol::kHeartbeatsPerTimeout * heartbeat_interval_)));
  }
  if (status.ok()) return;
  inbox.lost = true;
  inbox.buffered = false;
  observer.OnLost(peer, status);
}

absl::Status ShardTransport::Read(size_t peer, Observer& observer) {
  Inbox& inbox = inboxes_[peer];
  std::array<char, 64 << 10> fresh;
  ASSIGN_OR_RETURN(const size_t received,
                   sockets_[peer].TryReceive(std::as_writable_bytes(std::span(fresh))));
  if (received > 0) inbox.silent_beats = 0;
  inbox.buffered = received == fresh.size();
  inbox.bytes.append(fresh.data(), received);
  for (uint32_t length = 0; inbox.bytes.size() >= sizeof(length);) {
    std::memcpy(&length, inbox.bytes.data(), sizeof(length));
    // It may wrap the largest message of the lighthouse's.
    if (length > 2 * protocol::kMaxOfferBytes) return Error(kCorrupt, "it sent garbage");
    if (inbox.bytes.size() < sizeof(length) + length) break;
    observer.OnMessage(peer, inbox.bytes.substr(sizeof(length), length));
    inbox.bytes.erase(0, sizeof(length) + length);
  }
  return absl::OkStatus();
}

}  // namespace stayline::shards
