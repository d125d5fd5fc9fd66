// When a replica saves a checkpoint and when it loads one, with all of its shards in step.

#ifndef STAYLINE_MANAGER_CHECKPOINTER_H_
#define STAYLINE_MANAGER_CHECKPOINTER_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "manager/council.h"
#include "manager/equipment.h"
#include "stayline/manager.h"

namespace stayline {

// For the training thread. Without a folder it does nothing.
class Checkpointer {
 public:
  Checkpointer(CheckpointOptions options, Equipment& equipment, Council& council);

  // These return an error only if a hook fails, for training goes on without a checkpoint.
  // Only a state that has been audited is saved, so a save that is due may wait for the next step.
  absl::Status SaveIfDue(const StepInfo& step);
  absl::Status SaveAtFinish(const StepInfo& step);
  // Any failure is an error here: the state is about to be lost.
  absl::Status SaveBeforeLeaving();

  // Whether this replica means to save what `step` leads to, which the members must audit first.
  bool SavesAfter(const StepInfo& step) const;

  // Whether the folder may have something newer than what the seat's quorum would start from.
  absl::StatusOr<bool> HasNewerThan(const protocol::Seat& seat);
  // Loads the newest such checkpoint that is whole on all shards, and returns whether there was
  // one. The replica must have no seat.
  absl::StatusOr<bool> Resume(const protocol::Quorum& quorum);
  // The same for a replica whose healing broke off midway: with no state it can found no quorum.
  absl::StatusOr<bool> ResumeIfStateless();

 private:
  // `failure` tells of the disk, and the result of the hooks.
  absl::Status Save(absl::Status& failure);
  absl::Status SaveOrWarn();
  // Whether this shard has a file of that step, or of a later one.
  bool HasFrom(Step step) const;
  bool IsMultiple(int64_t step) const;

  // The newest version past `step` that shard 0 has a file of, and has not found wanting.
  absl::StatusOr<std::optional<Version>> Candidate(Step step);
  absl::Status Load(const checkpoint::Reader& reader);
  // `manifest` is changed to fit, if the options say so.
  absl::Status CheckFits(heal::Snapshot& manifest) const;
  void Report(const protocol::Quorum& quorum, const Version& loaded);

  const CheckpointOptions options_;
  Equipment& equipment_;
  Council& council_;
  const checkpoint::OnProgress on_progress_;

  int64_t period_;  // Of options_.every since the Unix epoch, so that all leaders keep one rhythm.
  bool owed_ = false;  // A save is due, and waits for an audit.
  std::optional<Step> last_led_;
  std::optional<Step> left_to_leader_;  // A recent step that another replica was to save.
  std::optional<Version> saved_;
  std::set<Version> rejected_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CHECKPOINTER_H_
