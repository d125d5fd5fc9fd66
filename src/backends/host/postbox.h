// Tagged messages to and from one peer. On the channel each is its Descriptor and then its bytes.

#ifndef STAYLINE_BACKENDS_HOST_POSTBOX_H_
#define STAYLINE_BACKENDS_HOST_POSTBOX_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/host/channel.h"
#include "group/descriptor.h"
#include "group/promise.h"

namespace stayline::host {

// A send or a receive that has been submitted.
struct Transfer {
  Descriptor descriptor;
  MutableBytes bytes;
  absl::Time deadline;
  absl::Duration timeout;
  uint64_t record = 0;  // Its number in the flight recorder.
  std::shared_ptr<void> keep_alive;
  Promise promise;

  bool sends() const { return descriptor.kind == OpKind::kSend; }
};

using Transfers = std::list<Transfer>;

// Never waits. For one thread.
class Postbox {
 public:
  explicit Postbox(Channel& channel) : channel_(channel) {}

  // Takes over `transfer`, which is in `from`.
  void Post(Transfers& from, Transfers::iterator transfer);

  // Moves what it can, and returns whether there was any; transfers that are complete go to `done`.
  //
  // A message that nobody has asked for stays in the channel, where it costs no memory and holds
  // the sender back. With `make_room` it is set aside instead, a piece at a time.
  bool Advance(bool make_room, Transfers& done);

  // For sleeping, as in Channel; it is to be woken if Advance with `make_room` could move.
  pollfd BeginSleep(bool make_room);
  void EndSleep(short events) { channel_.EndSleep(events); }

  // Why a transfer here can never complete, if so.
  absl::Status error() const;
  // The transfer with the earliest deadline, or null.
  const Transfer* MostUrgent() const;
  bool Receiving() const;
  bool has_sends() const { return !sends_.empty(); }

  // Gives up all transfers.
  void MoveAllTo(Transfers& to);

 private:
  struct Message {
    Descriptor descriptor;
    size_t arrived = 0;
    std::deque<std::vector<std::byte>> set_aside;  // What arrived while there was no receiver.
    Transfers receiver;                            // None or one.

    size_t missing() const { return descriptor.shape().bytes() - arrived; }
  };

  bool AdvanceSends(Transfers& done);
  bool ReadOn(bool make_room);
  // Pairs receives with messages, and completes those whose message is whole.
  bool Match(Transfers& done);

  Channel& channel_;
  Transfers sends_;
  size_t sent_ = 0;              // Of the first send, its descriptor included.
  Transfers receives_;           // Those without a message.
  std::list<Message> messages_;  // Only the last can be incomplete.
  absl::Status mismatch_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_POSTBOX_H_
