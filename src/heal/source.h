// The holder's side of a heal, which a QuorumSession owns from the start of a step to its vote.

#ifndef STAYLINE_HEAL_SOURCE_H_
#define STAYLINE_HEAL_SOURCE_H_

#include <atomic>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"

#include "heal/snapshot.h"
#include "heal/transfer.h"
#include "net/listener.h"

namespace stayline::heal {

// Serves a snapshot to the joiners of one quorum, in the background and straight from the program's
// buffers. Once the destructor returns nothing reads them any more, and a transfer that was under
// way has failed.
class Source {
 public:
  // Has `listener` to itself for its lifetime. `on_error` is called, on one of its threads, if it
  // cannot serve for a reason other than the joiner's going away.
  Source(net::Listener& listener, QuorumId quorum, Snapshot snapshot,
         std::optional<GpuLink> gpu_link, std::function<void(const absl::Status&)> on_error);

  // Goes on serving, and tells of no more errors.
  void Mute() { muted_ = true; }

 private:
  absl::Status AcceptJoiners(net::Listener& listener, QuorumId quorum,
                             const std::stop_token& stop) const;
  absl::Status Serve(const net::Socket& joiner, const std::stop_token& stop) const;
  absl::StatusOr<WireRequest> ReceiveAsk(const net::Socket& joiner,
                                         const net::Waiter& waiter) const;
  absl::Status SendOverGpuLink(const net::Socket& joiner, const WireRequest& ask,
                               const net::Waiter& waiter, const std::stop_token& stop) const;
  void Report(const absl::Status& ending) const;

  const std::function<void(const absl::Status&)> on_error_;
  const std::optional<GpuLink> gpu_link_;
  std::atomic<bool> muted_ = false;
  const Snapshot snapshot_;
  const std::vector<StateBuffer> buffers_;
  const std::string manifest_;
  std::jthread acceptor_;  // Owns a thread for each joiner.
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_SOURCE_H_
