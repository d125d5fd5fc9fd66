// When a replica saves a checkpoint and when it loads one, with all of its shards in step.

#ifndef STAYLINE_MANAGER_CHECKPOINTER_H_
#define STAYLINE_MANAGER_CHECKPOINTER_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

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
  //
  // What SaveIfDue writes stays a draft until the members have compared their state. OnAudit says
  // that they have done so at `version`.
  absl::Status SaveIfDue(const StepInfo& step);
  void OnAudit(const Version& version);
  absl::Status SaveAtFinish(const StepInfo& step);
  // Any failure is an error here: the state is about to be lost.
  absl::Status SaveBeforeLeaving();

  // Whether the folder may have something newer than what the seat's quorum would start from.
  absl::StatusOr<bool> HasNewerThan(const protocol::Seat& seat);
  // Loads the newest such checkpoint that is whole on all shards, and returns whether there was
  // one. The replica must have no seat.
  absl::StatusOr<bool> Resume(const protocol::Quorum& quorum);
  // The same for a replica whose healing broke off midway: with no state it can found no quorum.
  absl::StatusOr<bool> ResumeIfStateless();

 private:
  // A file that is removed unless it has been published.
  struct Draft {
    Draft(const Version& of, std::string at) : version(of), path(std::move(at)) {}
    Draft(const Draft&) = delete;
    Draft& operator=(const Draft&) = delete;
    ~Draft();

    const Version version;
    const std::string path;
    absl::Duration took;
  };

  // Makes `draft_` hold the present state, unless that needs no saving. `failure` tells of the
  // disk, and the result of the hooks.
  absl::Status WriteDraft(absl::Status& failure);
  absl::Status Publish();
  void WarnOf(const absl::Status& failure) const;
  // Whether this shard has a file of that step, or of a later one.
  bool HasFrom(Step step) const;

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
  std::optional<Step> last_led_;
  std::optional<Step> left_to_leader_;  // A recent step that another replica was to save.
  std::optional<Draft> draft_;
  std::optional<Version> saved_;
  std::set<Version> rejected_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CHECKPOINTER_H_
