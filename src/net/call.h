// The caller's half of the handshake in handshake.h. For one thread.

#ifndef STAYLINE_NET_CALL_H_
#define STAYLINE_NET_CALL_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

#include "net/handshake.h"
#include "net/socket.h"
#include "net/waiter.h"

namespace stayline::net {

// An outgoing connection to a Listener: over a Unix socket if both sides allow it and that turns
// out to work, otherwise over TCP. Its errors begin with the listener's address.
class Call {
 public:
  // Does not wait.
  static absl::StatusOr<Call> Begin(const std::string& handle, const Purpose& purpose,
                                    const CallOptions& options);
  // Makes a whole call.
  static absl::StatusOr<Socket> Make(const std::string& handle, const Purpose& purpose,
                                     const CallOptions& options, const Waiter& waiter);

  // Does what it can without waiting. Returns whether the listener has accepted the call and proved
  // who it is; until then, call it again when interest() is ready.
  absl::StatusOr<bool> Advance();
  pollfd interest() const;
  // Whether the listener's machine has taken the connection. An error after that does not show
  // that the listener is gone.
  bool connected() const { return stage_ != Stage::kConnecting; }

  Socket TakeSocket() && { return std::move(socket_); }

 private:
  enum class Stage : uint8_t { kConnecting, kHandshaking, kGreeted };

  Call() = default;

  absl::StatusOr<bool> Step();

  Socket socket_;
  std::string address_;
  Stage stage_ = Stage::kConnecting;
  Greeting greeting_ = {};
  Proof expected_ = {};
  Proof answer_ = {};
  size_t received_ = 0;  // Of `answer_`.
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_CALL_H_
