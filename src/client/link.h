// A shard's connection to the lighthouse.

#ifndef STAYLINE_CLIENT_LINK_H_
#define STAYLINE_CLIENT_LINK_H_

#include "absl/status/status.h"

#include "protocol/messages.h"

namespace stayline::client {

// Called on the link's own threads, with no lock of the link held. The calls may Send.
class LinkObserver {
 public:
  virtual ~LinkObserver() = default;

  // Whom the link is for. It does not change.
  virtual const protocol::Hello& identity() const = 0;

  // A new stream is open, and nothing has been sent on it.
  virtual void OnConnected() = 0;
  virtual void OnMessage(const protocol::Downward& message) = 0;
  // May come at the same time as the other calls.
  virtual void OnHeartbeatDue() = 0;
  // The stream has ended, or could not be opened. What was not sent is dropped.
  virtual void OnDisconnected(const absl::Status& reason) = 0;
};

// Reconnects whenever its stream breaks, until the lighthouse sends a last message or is sent one.
// Its destructor drops what is queued, and ends the calls to the observer.
class Link {
 public:
  virtual ~Link() = default;

  // Begins to connect. `observer` outlives the link.
  virtual void Start(LinkObserver& observer) = 0;

  // Queues `message` on the present stream. Never waits and never calls the observer.
  virtual void Send(protocol::Upward message) = 0;
};

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_LINK_H_
