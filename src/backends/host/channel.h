// The host backend's transport interface, under Mesh and P2pEngine. Shared memory and sockets
// implement it.

#ifndef STAYLINE_BACKENDS_HOST_CHANNEL_H_
#define STAYLINE_BACKENDS_HOST_CHANNEL_H_

#include <poll.h>

#include <cstddef>
#include <span>

#include "absl/status/status.h"

#include "base/bytes.h"

namespace stayline::host {

// An ordered stream of bytes to and from one peer. No call waits. For one thread at a time, except
// for the two shutdowns.
class Channel {
 public:
  virtual ~Channel() = default;

  // Each moves what it can, and returns how many bytes that was. No piece is empty.
  virtual size_t Write(std::span<const Bytes> pieces) = 0;
  virtual size_t Read(MutableBytes bytes) = 0;

  // The next `size` bytes where they lie, or null until all of them have come. They stay there
  // until Consume. They must have been written as one piece, or be one of the chunks into which a
  // longer piece divides from its start.
  virtual const std::byte* Peek(size_t size) = 0;
  virtual void Consume(size_t size) = 0;

  // Not OK once nothing more will come, or nothing more can be written. What the peer wrote before
  // it went can still be read.
  virtual const absl::Status& read_error() const = 0;
  virtual const absl::Status& write_error() const = 0;

  // To sleep until the channel can move: call BeginSleep, try once more, poll what it returned, and
  // call EndSleep with the events that poll reported.
  virtual pollfd BeginSleep(bool to_read, bool to_write) = 0;
  virtual void EndSleep(short events) = 0;

  // Ends the stream, and wakes a sleeper on either side. May be called from any thread.
  virtual void Shutdown() = 0;
  // The same for the peer, but this side's sleeper need not wake. What has been written is still
  // delivered if the peer writes more.
  virtual void ShutdownWrites() = 0;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CHANNEL_H_
