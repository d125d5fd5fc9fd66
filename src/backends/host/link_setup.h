// From a call to a Channel, for a Link. On a Unix socket the caller offers memory, and the other
// side says whether it could map it; a pair that fails at this keeps using its socket.

#ifndef STAYLINE_BACKENDS_HOST_LINK_SETUP_H_
#define STAYLINE_BACKENDS_HOST_LINK_SETUP_H_

#include <poll.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"

#include "backends/host/channel.h"
#include "base/shared_memory.h"
#include "net/call.h"

namespace stayline::host {

// Never waits. For one thread.
class LinkSetup {
 public:
  explicit LinkSetup(net::Call call) : call_(std::move(call)), is_caller_(true) {}
  explicit LinkSetup(net::Socket answered) : socket_(std::move(answered)), is_caller_(false) {}

  // Null until it is ready; until then, call it again when interest() is.
  absl::StatusOr<std::unique_ptr<Channel>> Advance();
  pollfd interest() const;

  bool unanswered() const { return call_.has_value(); }
  // Whether the peer's machine has taken the connection.
  bool connected() const { return !unanswered() || call_->connected(); }

 private:
  // Each returns whether the pair has settled on `memory_`, or on none.
  absl::StatusOr<bool> OfferMemory();
  absl::StatusOr<bool> TakeMemory();
  void TryMap(const Fd& memory);

  std::optional<net::Call> call_;
  net::Socket socket_;
  bool is_caller_;
  bool offered_ = false;
  std::optional<SharedMemory> memory_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_LINK_SETUP_H_
