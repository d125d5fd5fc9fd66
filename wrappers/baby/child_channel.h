// How a Baby group and its child are tied together. The messages are in baby.proto.
//
// The child is started as `stayline-baby VERSION PARENT_PID`, with a Unix socket as descriptor 3.
// On that it is passed the descriptors of a ChildChannel.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_CHANNEL_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_CHANNEL_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "absl/status/statusor.h"

#include "base/fd.h"
#include "base/shared_memory.h"
#include "group/roster.h"
#include "net/socket.h"
#include "wrappers/baby/mailbox.h"

namespace stayline::baby {

inline constexpr int kSocketFd = 3;

// The child runs each collective on the thread that reads it, so the rest needs a way around.
enum RingId : uint8_t { kCollectives, kOthers, kReplies, kRings };

// A staging slot has a window for buffers on the host and one for those on the GPU.
inline constexpr int kWindows = 2 * (1 + (2 * Roster::kMaxRanks));

struct Shared {
  std::array<Ring, kRings> rings;
  // For each window, how many of the child's copy requests the parent has made.
  std::array<std::atomic<uint32_t>, kWindows> copies_done;
};

// What both ends hold.
class ChildChannel {
 public:
  // The parent's end, which sends the child all that it needs for its own. `arena` is the file of
  // the host's regions.
  static absl::StatusOr<ChildChannel> Create(net::Socket socket, const Fd& arena,
                                             const net::Waiter& waiter);
  static absl::StatusOr<ChildChannel> Accept(net::Socket socket, Fd& arena,
                                             const net::Waiter& waiter);

  const net::Socket& socket() const { return socket_; }
  Shared& shared() const { return *reinterpret_cast<Shared*>(memory_.bytes().data()); }

  // They refer to this object, which must stay where it is.
  Outbox OutboxOf(RingId ring) const { return {shared().rings[ring], doorbells_[ring]}; }
  Inbox InboxOf(RingId ring) const { return {shared().rings[ring], doorbells_[ring]}; }

 private:
  ChildChannel(net::Socket socket, SharedMemory memory);

  net::Socket socket_;
  SharedMemory memory_;
  std::array<Fd, kRings> doorbells_;
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_CHANNEL_H_
