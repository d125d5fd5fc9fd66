// Resumes a replica from the newest whole checkpoint in its folders, with all of its shards in
// step.

#ifndef STAYLINE_MANAGER_CHECKPOINT_LOADER_H_
#define STAYLINE_MANAGER_CHECKPOINT_LOADER_H_

#include <cstdint>
#include <optional>
#include <set>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "manager/council.h"
#include "manager/equipment.h"

namespace stayline {

// For the training thread.
class CheckpointLoader {
 public:
  CheckpointLoader(bool resume_anyway, Equipment& equipment, Council& council);

  // Whether a folder may have something newer than what the slot's quorum would start from.
  absl::StatusOr<bool> HasNewerThan(const protocol::QuorumSlot& slot);
  // Loads the newest such checkpoint that is whole on all shards, and returns whether there was
  // one. The replica must have no slot.
  absl::StatusOr<bool> Resume(const protocol::Quorum& quorum);
  // The same for a replica whose healing broke off midway: with no state it can found no quorum.
  absl::StatusOr<bool> ResumeIfStateless();

 private:
  struct Found {
    Version version;
    uint64_t in_job_folder = 0;

    friend auto operator<=>(const Found&, const Found&) = default;
  };

  // The newest past `step` that shard 0 has a file of, and has not found wanting.
  absl::StatusOr<std::optional<Found>> Candidate(Step step);
  const checkpoint::Folder& FolderOf(const Found& found) const;
  absl::Status Load(const checkpoint::Reader& reader);
  // `manifest` is changed to fit, if the options say so.
  absl::Status CheckFits(heal::Snapshot& manifest) const;
  void ReportResume(const protocol::Quorum& quorum, const Found& loaded);
  void ReportRollback(const protocol::Quorum& quorum, Step from, Step to);

  const bool resume_anyway_;
  Equipment& equipment_;
  Council& council_;
  const checkpoint::OnProgress on_progress_;
  std::set<Found> rejected_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CHECKPOINT_LOADER_H_
