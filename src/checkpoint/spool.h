// The bytes of a checkpoint, between the thread that reads the state and the one that writes to the
// disk. With an Extent to hold them all, the first never waits for the second.

#ifndef STAYLINE_CHECKPOINT_SPOOL_H_
#define STAYLINE_CHECKPOINT_SPOOL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"

#include "base/bytes.h"
#include "base/mutex.h"
#include "checkpoint/extent.h"

namespace stayline::checkpoint {

// One thread appends, one takes, and any may end either side.
class Spool {
 public:
  // Without a `copy` it holds only this much that has not been taken.
  static constexpr size_t kWindowBytes = size_t{4} << 20;

  Spool(uint64_t size, std::optional<Extent> copy) : size_(size), copy_(std::move(copy)) {}
  // For bytes that are all there.
  explicit Spool(const Extent& full) : size_(full.size), copy_(full), appended_(full.size) {}

  uint64_t size() const { return size_; }
  const std::optional<Extent>& copy() const { return copy_; }

  absl::Status Append(Bytes bytes);
  // Replaces `bytes` by the next, once there are any. Gives kAborted after Abandon.
  absl::Status Take(std::vector<std::byte>& bytes);
  // No more are taken, so Append waits no longer.
  void Abandon();

 private:
  const uint64_t size_;
  const std::optional<Extent> copy_;

  Mutex mutex_;
  CondVar changed_;
  std::vector<std::byte> window_ ABSL_GUARDED_BY(mutex_);
  uint64_t appended_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t taken_ ABSL_GUARDED_BY(mutex_) = 0;
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_SPOOL_H_
