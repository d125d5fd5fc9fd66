// How a Mesh or a P2pEngine gets a channel to a peer when it first needs one, and gives it back.

#ifndef STAYLINE_BACKENDS_HOST_LINKS_H_
#define STAYLINE_BACKENDS_HOST_LINKS_H_

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

#include "backends/host/channel.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "stayline/ids.h"

namespace stayline::host {

// Each kind of traffic has its own connections, so that none holds up another.
enum Lane : uint8_t { kCollectiveLane, kMessageLane, kSignalLane, kLanes };

struct Arrival {
  // In place of a peer: the error is the whole group's.
  static constexpr Rank kEverybody = Rank(-1);

  Rank peer;
  absl::StatusOr<std::unique_ptr<Channel>> channel;
  std::optional<Marker> end = {};  // If there is none because the peer has ended the session.
};

// Where a lane's channels arrive, asked for or not. Thread-safe.
class LinkInbox {
 public:
  // `doorbell` is an eventfd.
  explicit LinkInbox(Fd doorbell) : doorbell_(std::move(doorbell)) {}

  void Deliver(Arrival arrival);
  // Costs no lock if there are none.
  std::vector<Arrival> Take();

  // The owner polls this when it sleeps, and then calls EndSleep with the events. Ring wakes it, as
  // an arrival does.
  pollfd BeginSleep() const { return {.fd = doorbell_.get(), .events = POLLIN}; }
  void EndSleep(short events) const;
  void Ring() const;

 private:
  const Fd doorbell_;
  std::atomic<bool> filled_ = false;
  Mutex mutex_;
  std::vector<Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
};

// One lane of one communicator. Thread-safe, and no call waits.
class Links {
 public:
  // Closes it, if that has not been done.
  virtual ~Links() = default;

  virtual LinkInbox& inbox() const = 0;

  // Has a channel to `peer` delivered, or an error; perhaps never, if the peer hangs. It is `late`
  // once all ranks are known to have joined, so that one which is not there has left.
  virtual void Want(Rank peer, bool late) = 0;

  // Takes no more channels, and tells the peers so with the kind and the ranks of `end`. The
  // channels that are given back are kept for later communicators.
  virtual void Close(std::vector<Arrival> given_back, const Marker& end) = 0;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_LINKS_H_
