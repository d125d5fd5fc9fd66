// Writes a replica's state to the job's folder, or failing that to the run's own, with all of its
// shards in step. SaveSchedule and the lighthouse say when.

#ifndef STAYLINE_MANAGER_CHECKPOINT_SAVER_H_
#define STAYLINE_MANAGER_CHECKPOINT_SAVER_H_

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "manager/council.h"
#include "manager/equipment.h"

namespace stayline {

// For the training thread.
class CheckpointSaver {
 public:
  // What the disks have said.
  struct Result {
    absl::Status as_asked;  // OK too if the job has no folder.
    absl::Status anywhere;
  };

  CheckpointSaver(Equipment& equipment, Council& council);

  // Saves the present version, unless that has been done. An error is that of a hook.
  absl::StatusOr<Result> Save();
  // Saves a state that may not be whole, where no run resumes from it unasked. Returns the folder.
  absl::StatusOr<std::string> SaveAside();
  // The program may change the state, though the version stays.
  void Invalidate() { saved_.clear(); }
  // Whether this shard has a file of that step, or of a later one.
  bool HasFrom(Step step) const;

 private:
  absl::StatusOr<heal::Snapshot> Capture();
  absl::Status Write(const checkpoint::Folder& folder, const heal::Snapshot& snapshot, int keep);
  void Prune(const checkpoint::Folder& folder, const Version& latest, int keep);

  Equipment& equipment_;
  Council& council_;
  const checkpoint::OnProgress on_progress_;
  std::map<const checkpoint::Folder*, Version> saved_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CHECKPOINT_SAVER_H_
