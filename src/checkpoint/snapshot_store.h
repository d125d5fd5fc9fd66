// The memory tier: snapshots that a launcher holds for the replicas of its host, so that they
// outlive all of those. Each is the bytes of a checkpoint file.
//
// The store is one sparse file in anonymous memory, which goes with the launcher. Each shard has a
// few slots in it. A snapshot is written to one that does not have the newest, and counts only once
// it is sealed; so a kill at any moment leaves the newest whole. A lock on the slot, which ends
// with its holder, keeps a writer from what another process is writing or reading.

#ifndef STAYLINE_CHECKPOINT_SNAPSHOT_STORE_H_
#define STAYLINE_CHECKPOINT_SNAPSHOT_STORE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "checkpoint/extent.h"
#include "stayline/ids.h"

namespace stayline::checkpoint {

// For any thread of any process of the launcher's.
class SnapshotStore {
 public:
  struct Label {
    uint64_t job = 0;  // A hash of all that tells one job of the run from another.
    int shard = 0;
    int shard_count = 1;
    Version version = {};
    std::string folder = {};  // Where it would be saved. May be empty.
  };

  // The slot is locked while any copy of `bytes` lasts.
  struct Snapshot {
    Label label;
    Extent bytes;
  };

  // For the launcher.
  static absl::StatusOr<SnapshotStore> Create();
  // For a replica, with the launcher's `path`.
  static absl::StatusOr<SnapshotStore> Attach(const std::string& path);

  // Of this process's descriptor, which unlike an inherited one survives a wrapper script.
  std::string path() const;
  // Not 0, and as good as unique among a job's launchers.
  uint32_t id() const { return id_; }

  // A slot for `size` bytes. Gives kExhausted if the store would take more than a quarter of the
  // memory that is otherwise `available`, and kAborted if all slots are in use.
  absl::StatusOr<Snapshot> Claim(const Label& label, uint64_t size,
                                 absl::FunctionRef<uint64_t()> available) const;
  // The places of a shard's first two snapshots, which are not locked, so that their memory can be
  // allocated ahead of time. Empty if it has had any, or there is no room.
  std::vector<Extent> Reserve(const Label& label, uint64_t size,
                              absl::FunctionRef<uint64_t()> available) const;
  // For one that has been filled.
  absl::Status Seal(const Snapshot& snapshot) const;

  // The sealed ones of a shard, the last sealed first.
  std::vector<Label> List(int shard) const;
  // The one with that job, shard and version. Gives kAborted if there is none.
  absl::StatusOr<Snapshot> Open(const Label& label) const;
  // Leaves none of that job's sealed, and gives back the memory of those that are not in use.
  void Clear(uint64_t job) const;

 private:
  struct Header;

  SnapshotStore(std::shared_ptr<const Fd> file, uint32_t id) : file_(std::move(file)), id_(id) {}

  std::vector<Header> HeadersOf(int shard) const;
  // Null if another process's lock is in the way.
  std::shared_ptr<const Fd> Lock(uint64_t slot, bool exclusive) const;
  void Free(uint64_t slot) const;

  std::shared_ptr<const Fd> file_;
  uint32_t id_ = 0;
};

// A copy of `size` bytes for this process alone, unless those of all shards would take more than a
// quarter of what is `available`.
std::optional<Extent> AllocateCopy(uint64_t size, int shard_count, uint64_t available);

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_SNAPSHOT_STORE_H_
