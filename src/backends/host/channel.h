// The host backend's transport interface, under Mesh and P2pEngine. Shared memory and sockets
// implement it.

#ifndef STAYLINE_BACKENDS_HOST_CHANNEL_H_
#define STAYLINE_BACKENDS_HOST_CHANNEL_H_

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/status.h"

#include "base/bytes.h"
#include "net/socket.h"

namespace stayline::host {

// The most that can be Peeked at once. It stays in a core's cache while it is worked on.
inline constexpr size_t kChunkBytes = 256 << 10;

// A channel outlasts the communicators that use it, and markers set the data of one apart from the
// next one's. link.h has the protocol. It is sent as it is.
struct Marker {
  // NOLINTNEXTLINE(performance-enum-size): the struct must have no padding.
  enum Kind : uint32_t { kOpen, kOpenLate, kStart, kEnd, kEndByTimeout };

  uint64_t session = 0;
  uint64_t roster = 0;  // A hash of all handles.
  Kind kind = kEnd;
  // In an opening: the sender. In an end: the rank that was lost or late, if one was, and the rank
  // that saw it.
  int32_t rank = -1;
  int32_t witness = -1;
  uint32_t joined = 0;  // In an end: all ranks had come, so it answers nobody who is still joining.
};

// An ordered stream of bytes to and from one peer. No call waits. For one thread at a time, except
// for socket().
class Channel {
 public:
  explicit Channel(net::Socket socket)
      : socket_(std::make_shared<const net::Socket>(std::move(socket))) {}
  // The peer finds the stream ended, whoever else still has the socket.
  virtual ~Channel() { socket_->ShutdownWrites(); }

  const std::shared_ptr<const net::Socket>& socket() const { return socket_; }

  // Each moves what it can, and returns how many bytes that was. No piece is empty. What Write has
  // not counted must be the start of its next call, or be given to Abandon.
  virtual size_t Write(std::span<const Bytes> pieces) = 0;
  virtual size_t Read(MutableBytes bytes) = 0;
  // No more data will be written, and the memory of `unsent` may go away.
  virtual void Abandon(std::span<const Bytes> unsent) = 0;

  // The next `size` bytes where they lie, or null until all of them have come. They stay there
  // until Consume. They must have been written as one piece, or be one of the chunks into which a
  // longer piece divides from its start.
  virtual const std::byte* Peek(size_t size) = 0;
  virtual void Consume(size_t size) = 0;

  // No data may be written from PostMarker until FlushMarkers has returned true.
  virtual void PostMarker(const Marker& marker) = 0;
  virtual bool FlushMarkers() = 0;
  // Whether Read or Peek has stopped at a marker, which TakeMarker then returns.
  virtual bool at_marker() const = 0;
  // Discards data up to the next marker. Nothing if that has yet to come.
  virtual std::optional<Marker> TakeMarker() = 0;

  // Not OK once nothing more will come, or nothing more can be written. What the peer wrote before
  // it went can still be read.
  virtual const absl::Status& read_error() const = 0;
  virtual const absl::Status& write_error() const = 0;

  // To sleep until the channel can move: call BeginSleep, try once more, poll what it returned, and
  // call EndSleep with the events that poll reported.
  virtual pollfd BeginSleep(bool to_read, bool to_write) = 0;
  virtual void EndSleep(short events) = 0;

 private:
  const std::shared_ptr<const net::Socket> socket_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CHANNEL_H_
