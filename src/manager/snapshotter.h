// A shard's part in a snapshot: reading the state on a thread of its own while the step computes,
// to hash it, to copy it to the launcher's memory, and to feed a write. protocol/saving.h decides
// when, and what becomes of the result.

#ifndef STAYLINE_MANAGER_SNAPSHOTTER_H_
#define STAYLINE_MANAGER_SNAPSHOTTER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "heal/capture.h"
#include "manager/checkpoint_store.h"
#include "manager/snapshot_reading.h"
#include "protocol/actions.h"

namespace stayline {

// Keeps snapshots within a share of the training time. Their cost is the pause of the training
// thread and all processor time of the other, which may be taken from it.
class SnapshotBudget {
 public:
  static constexpr double kShare = 0.008;

  // Counts the time of a step, and returns whether the next can afford a snapshot. One that is
  // `under_way` is taken to cost what the last did.
  bool Earn(absl::Duration time, bool under_way);
  // Before the first, whose cost is a guess from its size, and is paid in advance.
  bool Affords(uint64_t bytes);
  void Spend(absl::Duration cost);
  // For `span` of training, none is affordable.
  void Suspend(absl::Duration span) { credit_ = -kShare * span; }

 private:
  absl::Duration credit_;
  std::optional<absl::Duration> prepaid_;
  std::optional<absl::Duration> last_cost_;
};

// For the training thread.
class Snapshotter {
 public:
  Snapshotter(heal::StateCapture& capture, CheckpointStore& checkpoints,
              checkpoint::OnProgress on_progress);
  Snapshotter(const Snapshotter&) = delete;
  Snapshotter& operator=(const Snapshotter&) = delete;
  ~Snapshotter() { Drop(); }

  // Once in a training step, for the ballot.
  protocol::SnapshotWish Wish();

  // As the actions of these names.
  protocol::result::Snapshot Begin(const protocol::action::BeginSnapshot& action);
  protocol::result::Digest Await(absl::Duration patience);
  void Keep();
  // When it returns, nothing reads the state.
  void Drop();
  // The job has finished, so its snapshots' memory is given back.
  void Clear();

 private:
  absl::Status Prepare(const protocol::action::BeginSnapshot& action);
  absl::Status PrepareCopy(const protocol::action::BeginSnapshot& action,
                           SnapshotReading::Work& work);
  void AllocateAhead(uint64_t bytes);
  std::optional<checkpoint::Extent> OwnCopy(uint64_t size, bool keeps);
  void ClaimMemory(const Version& version, uint64_t size);
  const SnapshotReading::Result& AwaitReading(absl::Duration patience);

  heal::StateCapture& capture_;
  CheckpointStore& checkpoints_;
  const checkpoint::OnProgress on_progress_;
  SnapshotBudget budget_;
  std::optional<absl::Time> wished_at_;
  bool reported_shortage_ = false;
  bool knows_size_ = false;
  std::optional<checkpoint::Extent> own_copy_;  // A leader with no launcher keeps its memory.
  std::jthread allocator_;

  // The snapshot under way.
  std::unique_ptr<SnapshotReading> reading_;
  std::optional<checkpoint::SnapshotStore::Snapshot> in_memory_;
  bool writes_ = false;
  bool streams_ = false;  // The reading has to wait for the disk.
  absl::Duration pause_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_SNAPSHOTTER_H_
