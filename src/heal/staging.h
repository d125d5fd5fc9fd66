// Reading and writing state wherever it lives.

#ifndef STAYLINE_HEAL_STAGING_H_
#define STAYLINE_HEAL_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/bytes.h"
#include "device/bounce_buffer.h"
#include "stayline/state.h"

namespace stayline::heal {

// Waits for all that the streams of those buffers which are on a GPU hold now.
absl::Status AwaitStreams(const std::vector<StateBuffer>& buffers, absl::Duration timeout,
                          const std::stop_token& stop);

// A chunk of host memory is used where it lies. One on a GPU passes through a pinned window of
// kChunkBytes, so it is good until the next call. Two windows take turns: the caller works on one
// while the other is copied. For one thread.
class Staging {
 public:
  Staging() = default;
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() { Flush().IgnoreError(); }

  // Also begins to fetch `next`, which the caller expects to read after it.
  absl::StatusOr<Bytes> Read(const Buffer& chunk, const Buffer& next = {});

  // Where to put the new contents of `chunk`, before calling Write. They arrive by Flush.
  absl::StatusOr<MutableBytes> RoomFor(const Buffer& chunk);
  absl::Status Write(const Buffer& chunk);
  absl::Status Flush();

  // Whole buffers, of which at most one is on a GPU. It flushes.
  absl::Status Copy(const Buffer& from, const Buffer& to);

 private:
  // Opens it if need be.
  absl::StatusOr<const BounceBuffer*> BounceBufferFor(const Buffer& chunk, int turn);
  absl::Status Begin(CopyOp::Way way, const Buffer& chunk, int turn);

  std::map<std::pair<int, int>, BounceBuffer> bounce_buffers_;  // By GPU and turn.
  int turn_ = 0;
  MutableBytes fetched_;  // What the bounce buffer whose turn is next has been sent for.
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_STAGING_H_
