// The connection to one peer on one lane, for all of its life in a LinkPool.
//
// Either side may call. If both do, the call from the greater id is answered. A connection that
// breaks before it is lent is made again, as it may only have been an old one; a call that finds no
// listener means that the peer is gone.
//
// A session is the use of a lane by one communicator. To lend the channel to one, both sides send
// kOpen, then kStart once they have the other's kOpen, and lend it once they have the other's
// kStart. So data is only ever sent to a reader that is in the same session. kEnd follows the data.
// Whatever comes while the channel is not lent is discarded, which also keeps a peer that is still
// writing from being stuck.

#ifndef STAYLINE_BACKENDS_HOST_LINK_H_
#define STAYLINE_BACKENDS_HOST_LINK_H_

#include <poll.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/host/link_setup.h"
#include "backends/host/links.h"

namespace stayline::host {

// Who is in a communicator, as links see it.
struct Members {
  uint64_t session = 0;  // A hash of the id.
  uint64_t roster = 0;   // A hash of the handles.
  Rank rank;
  std::vector<std::string> handles;
  std::vector<uint64_t> ids;  // A hash of each.
};

// Told of each socket that is lent, on the pool's thread.
using SocketObserver = std::function<void(Lane, const std::shared_ptr<const net::Socket>&)>;

struct Session {
  std::shared_ptr<const Members> members;
  SocketObserver on_lent;
  LinkInbox inbox;
};

// Never waits. For the pool's thread. A `session` is the lane's present one, and may be null.
class Link {
 public:
  // `options` outlives it, as does `ended`, which has the end of each of the lane's last sessions.
  Link(Lane lane, uint64_t own_id, uint64_t peer_id, const net::CallOptions& options,
       const std::deque<Marker>& ended)
      : lane_(lane), own_id_(own_id), peer_id_(peer_id), options_(options), ended_(ended) {}

  // Events. Each makes the link due.
  void Want(Rank peer, bool late);
  bool TakesCall() const;
  void Answer(net::Socket socket);
  void BeginSession();
  // `given_back` is null if the channel was not lent, or is not to be kept.
  void EndSession(std::unique_ptr<Channel> given_back, const Marker& end);
  void OnPolled(short events);

  // Does what it can. It is due again when interest() is ready, or at due_at().
  void Advance(Session* session);
  pollfd interest() const { return interest_; }
  absl::Time due_at() const { return due_at_; }

  bool wanted() const { return wanted_; }
  bool connected() const { return lent_ || channel_ != nullptr || setup_.has_value(); }
  // When it was given back, if nobody has asked for it since.
  std::optional<absl::Time> idle_since() const;

 private:
  absl::Status Connect(const Session* session);
  absl::Status Negotiate(Session* session);
  void OnMarker(const Marker& marker, Session* session);
  void OnOpening(const Marker& marker, Session& session);
  void OnOtherOpening(const Marker& marker);
  void Open(const Members& members);
  void Post(const Members& members, Marker::Kind kind);
  void Lend(Session& session);
  void OnBroken(const absl::Status& error, Session* session);

  const Lane lane_;
  const uint64_t own_id_;
  const uint64_t peer_id_;
  const net::CallOptions& options_;
  const std::deque<Marker>& ended_;

  // At most one of these three holds.
  std::optional<LinkSetup> setup_;
  std::unique_ptr<Channel> channel_;
  bool lent_ = false;

  // In the present session.
  Rank peer_;
  bool wanted_ = false;
  bool late_ = false;
  int failures_ = 0;
  absl::Time call_at_;

  // On the present channel.
  enum class Stage : uint8_t { kIdle, kOpened, kStarted, kBothStarted };
  Stage stage_ = Stage::kIdle;
  absl::Time posted_at_;
  std::optional<Marker> early_opening_;  // Of a session that this side has yet to begin.
  std::optional<absl::Time> given_back_at_;

  pollfd interest_ = {.fd = -1};
  absl::Time due_at_ = absl::InfinitePast();
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_LINK_H_
