// gRPC knows a connection from the Gate only by its descriptor. This says who is behind it.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_PEERS_H_
#define STAYLINE_LIGHTHOUSE_SERVER_PEERS_H_

#include <string>
#include <unordered_map>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

#include "base/mutex.h"

namespace stayline::lighthouse {

// It is for messages, and never for a decision: a call can outlive its descriptor, which is then
// used again. Any thread may use it.
class Peers {
 public:
  struct Peer {
    std::string address;
    absl::Status verdict;  // If it was not admitted, what it is to be told.
  };

  void Add(int fd, Peer peer);
  // `name` is gRPC's. One that has not come through the Gate is its own address.
  Peer Find(const std::string& name) const;

  // At most one line in ten seconds, since a replica that is refused tries ten times a second.
  void LogRefusal(absl::string_view address, absl::string_view why);

 private:
  mutable Mutex mutex_;
  std::unordered_map<std::string, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  absl::Time logged_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_PEERS_H_
