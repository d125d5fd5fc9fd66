// Tagged messages to and from one peer. On the channel each is its Descriptor and then its bytes. A
// receive takes the first message whose descriptor has the same `sequence` and `topic`.

#ifndef STAYLINE_BACKENDS_HOST_PEER_MESSAGES_H_
#define STAYLINE_BACKENDS_HOST_PEER_MESSAGES_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "backends/host/channel.h"
#include "group/descriptor.h"
#include "group/stager.h"

namespace stayline::host {

// A send or a receive that has been submitted.
struct Transfer {
  Descriptor descriptor;
  MutableBytes bytes;
  Stager* stager = nullptr;  // If set, the only way to `bytes`.
  Rank* sender = nullptr;    // If set, this receives from any peer, and tells which.
  absl::Time deadline = absl::InfiniteFuture();
  absl::Duration timeout = absl::InfiniteDuration();
  // Called on the P2P engine's thread when the transfer has ended, well or badly.
  std::function<void(const absl::Status&)> done;

  bool sends() const { return descriptor.kind == OpKind::kSend; }
};

using Transfers = std::list<Transfer>;

// Never waits. For one thread.
class PeerMessages {
 public:
  // Transfers wait until it has a channel, which outlives it, or the reason why there will be none.
  void Connect(const absl::StatusOr<Channel*>& channel);

  // Takes over `transfer`, which is in `from`.
  void Post(Transfers& from, Transfers::iterator transfer);

  // Moves what it can, and returns whether there was any; transfers that are complete go to `done`.
  //
  // A message that nobody has asked for stays in the channel, where it costs no memory and holds
  // the sender back. With `make_room` it is set aside instead, a piece at a time.
  bool Advance(bool make_room, Transfers& done);

  // Whether a message has begun to arrive that `receive` would take, and none of those here will.
  bool HasMessageFor(const Transfer& receive) const;

  // For sleeping, as in Channel; it is to be woken if Advance with `make_room` could move.
  pollfd BeginSleep(bool make_room);
  void EndSleep(short events) { channel_->EndSleep(events); }

  // Why a transfer here can never complete, if so.
  absl::Status error() const;
  // Whether a message may yet come.
  bool MaySend() const { return read_error().ok(); }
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

    size_t missing() const {
      return descriptor.over_nccl ? 0 : descriptor.shape().bytes() - arrived;
    }
  };

  const absl::Status& read_error() const {
    return channel_ != nullptr ? channel_->read_error() : link_error_;
  }

  bool AdvanceSends(Transfers& done);
  // The bytes of `send` from `offset` on, or as many of them as its stager has brought.
  Bytes Unsent(const Transfer& send, size_t offset);
  bool ReadOn(bool make_room);
  size_t ReadInto(const Transfer& receive, size_t offset);
  void Place(const Transfer& receive, size_t offset, Bytes piece);
  void Copy(const Transfer& transfer, CopyOp::Way way, size_t offset, size_t bytes);
  // Pairs receives with messages, and completes those whose message is whole.
  bool Match(Transfers& done);

  Channel* channel_ = nullptr;
  absl::Status link_error_;
  Transfers sends_;
  size_t sent_ = 0;              // Of the first send, its descriptor included.
  size_t fetched_ = 0;           // Of its bytes, by its stager.
  Transfers receives_;           // Those without a message.
  std::list<Message> messages_;  // Only the last can be incomplete.
  absl::Status fault_;           // A message did not fit its receive, or a stager failed.
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_PEER_MESSAGES_H_
