// Carries messages between shard 0 and its siblings, and notices when one of them is gone.

#ifndef STAYLINE_SHARDS_TRANSPORT_H_
#define STAYLINE_SHARDS_TRANSPORT_H_

#include <cstddef>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/fd.h"
#include "base/mutex.h"
#include "net/socket.h"

namespace stayline::shards {

// What a rendezvous yields.
struct Connections {
  std::vector<net::Socket> sockets;  // To shards 1 and up; on those, the one to shard 0.
  absl::Duration heartbeat_interval;
  Fd wake;             // An eventfd.
  uint64_t nonce = 0;  // Random, and the same on all shards.
};

class ShardTransport {
 public:
  // Called on the transport's thread, with no lock held. A peer is an index into
  // Connections::sockets.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnMessage(size_t peer, const std::string& message) = 0;
    // Something must be sent on each connection, or its far end counts this process as gone.
    virtual void OnHeartbeatDue() = 0;
    // The connection is closed, silent or garbled, and nothing more comes from it.
    virtual void OnLost(size_t peer, const absl::Status& cause) = 0;
  };

  explicit ShardTransport(Connections connections);
  ~ShardTransport() { Stop(); }

  size_t size() const { return sockets_.size(); }

  // With no connections there is no thread.
  void Start(Observer& observer);
  // Ends the calls to the observer, and closes the connections.
  void Stop();

  // Never waits. May be called from any thread.
  void SendToAll(const std::string& message);

 private:
  struct Inbox {
    std::string bytes;
    int silent_beats = 0;
    bool lost = false;
    bool buffered = true;  // TLS may have read ahead, of which poll knows nothing.
  };

  void Run(Observer& observer, const std::stop_token& stop);
  // Reads what `peer` has sent, and at a `beat` counts its silence.
  void Hear(size_t peer, bool polled, bool beat, Observer& observer);
  absl::Status Read(size_t peer, Observer& observer);
  void Write(size_t peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::vector<net::Socket> sockets_;
  const absl::Duration heartbeat_interval_;
  const Fd wake_;
  std::vector<Inbox> inboxes_;  // The thread's.

  Mutex mutex_;
  std::vector<std::string> outboxes_ ABSL_GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace stayline::shards

#endif  // STAYLINE_SHARDS_TRANSPORT_H_
