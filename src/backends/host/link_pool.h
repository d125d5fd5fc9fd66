// What outlasts a group's communicators: its listener, and its connections to peers. A connection
// is made when a communicator first needs it. Those of collectives are kept for the next
// communicator, so a change of members costs the survivors no new ones.

#ifndef STAYLINE_BACKENDS_HOST_LINK_POOL_H_
#define STAYLINE_BACKENDS_HOST_LINK_POOL_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

#include "backends/host/link.h"
#include "backends/host/links.h"
#include "base/mutex.h"
#include "net/listener.h"

namespace stayline::host {

uint64_t IdOf(const std::string& handle);

// One thread makes and answers all calls, and has every channel that is not lent. It takes no part
// in operations. Thread-safe.
class LinkPool {
 public:
  static absl::StatusOr<std::unique_ptr<LinkPool>> Open(net::Listener listener);

  // `doorbell` is an eventfd.
  LinkPool(net::Listener listener, Fd doorbell);
  ~LinkPool();

  const std::string& handle() const { return listener_.handle(); }

  // Begins a session on `lane`, whose last one has been closed. The pool outlives the result.
  absl::StatusOr<std::unique_ptr<Links>> Join(Lane lane, std::shared_ptr<const Members> members,
                                              SocketObserver on_lent);

 private:
  class LaneLinks;
  using Key = std::pair<Lane, uint64_t>;  // The peer's id.

  // Has the thread run `command`.
  void Post(std::function<void()> command);

  // The rest is the thread's.
  void Run();
  // Returns false if it is time to stop.
  bool RunCommands();
  void TakeCalls();
  void Sleep();
  Link& LinkFor(const Key& key);
  void MakeRoom();
  void EndSession(Lane lane, std::vector<Arrival> given_back, Marker end);
  void OnCannotAccept(const absl::Status& error);

  net::Listener listener_;
  const uint64_t id_ = IdOf(handle());
  const Fd doorbell_;
  std::array<std::shared_ptr<Session>, kLanes> sessions_;
  std::array<std::deque<Marker>, kLanes> ended_;  // Oldest first.
  std::map<Key, Link> links_;
  absl::Time accept_at_ = absl::InfinitePast();

  Mutex mutex_;
  std::vector<std::function<void()>> commands_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_LINK_POOL_H_
