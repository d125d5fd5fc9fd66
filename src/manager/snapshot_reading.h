// One pass over a captured state, which encodes it for a Spool and then hashes it.

#ifndef STAYLINE_MANAGER_SNAPSHOT_READING_H_
#define STAYLINE_MANAGER_SNAPSHOT_READING_H_

#include <atomic>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "checkpoint/file.h"
#include "checkpoint/spool.h"
#include "heal/snapshot.h"

namespace stayline {

// For the training thread, which alone may let go of what the hooks have lent.
class SnapshotReading {
 public:
  struct Work {
    heal::Snapshot snapshot;
    std::optional<checkpoint::Encoder> encoder = {};
    std::shared_ptr<checkpoint::Spool> spool = {};  // If there is an encoder.
    std::vector<Buffer> to_hash = {};
  };

  struct Result {
    absl::Status status = {};
    uint64_t digest = 0;
    absl::Duration processor_time = {};  // In the background.
  };

  SnapshotReading(Work work, bool in_background);
  SnapshotReading(const SnapshotReading&) = delete;
  SnapshotReading& operator=(const SnapshotReading&) = delete;
  // Cuts it short, and waits for that. The spool must not be waiting for a disk.
  ~SnapshotReading() { stop_ = true; }

  // Null if it is not over within `longest`.
  const Result* Await(absl::Duration longest) const;
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  absl::Status TakeSamples();
  absl::Status Read(Result& result);

  const Work work_;
  std::map<uint64_t, uint64_t> samples_;  // The checksums of some buffers' ends, by index.
  std::atomic<bool> stop_ = false;
  std::atomic<uint64_t> bytes_read_ = 0;
  std::shared_future<Result> result_;  // Last, since its destructor joins the thread.
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_SNAPSHOT_READING_H_
