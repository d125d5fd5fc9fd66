// Reading and writing state wherever it lives.

#ifndef STAYLINE_HEAL_STAGING_H_
#define STAYLINE_HEAL_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/bytes.h"
#include "device/dock.h"
#include "stayline/state.h"

namespace stayline::heal {

// Waits for all that the streams of those buffers which are on a GPU hold now.
absl::Status AwaitStreams(const std::vector<StateBuffer>& buffers, absl::Duration timeout,
                          const std::stop_token& stop);

// A chunk of host memory is used where it lies. One on a GPU passes through a pinned window of
// kChunkBytes, so it is good until the next call. For one thread.
class Staging {
 public:
  absl::StatusOr<Bytes> Read(const Buffer& chunk);

  // Where to put the new contents of `chunk`, before calling Write.
  absl::StatusOr<MutableBytes> RoomFor(const Buffer& chunk);
  absl::Status Write(const Buffer& chunk);

  // Whole buffers, of which at most one is on a GPU.
  absl::Status Copy(const Buffer& from, const Buffer& to);
  // A hash of all of `buffer`, which is the same wherever that lies.
  absl::StatusOr<uint64_t> Digest(const Buffer& buffer, uint64_t seed = 0);

 private:
  absl::Status Carry(Trip::Way way, const Buffer& chunk);

  std::map<int, Dock> docks_;  // By GPU.
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_STAGING_H_
