// The part of a ReplicaMachine that puts the state where it outlives the process: in the launcher's
// memory, and in the job's folder or failing that in the run's own.
//
// While the job trains, that costs a step next to nothing. The members agree in one vote that the
// next step has a snapshot. While it computes, all hash their state, one for each launcher copies
// it, and the leader begins to write it if save_schedule.h says so. The step's vote compares the
// digests, and only then do the copies count (G10). writing.h follows the write from there.
//
// A replica waits for a save only if it may be the last to hold the state: see also ending.h.

#ifndef STAYLINE_PROTOCOL_SAVING_H_
#define STAYLINE_PROTOCOL_SAVING_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "protocol/member_rules.h"
#include "protocol/membership.h"
#include "protocol/save_schedule.h"
#include "protocol/sequence.h"
#include "protocol/writing.h"

namespace stayline::protocol {

class Saving {
 public:
  struct Outcome {
    absl::Status captured = {};  // An error of a hook, after which no folder was tried.
    absl::Status as_asked = {};  // OK too if the job has no folder.
    absl::Status anywhere = {};
  };

  Saving(Sequence& sequence, MemberRules& rules, Membership& membership, Writing& writing)
      : sequence_(sequence), rules_(rules), membership_(membership), writing_(writing) {}

  // As in call::Introduce.
  void SetPlaces(std::vector<Folder> folders, uint32_t store);
  // A replica with no folder for the job takes that of the quorum that it has been offered.
  void AdoptJobFolder();
  bool has_folder() const { return !folders_.empty(); }
  bool has_job_folder() const { return std::ranges::count(folders_, Folder::kJob) > 0; }

  // A training step, in this order. It fails only if a hook does, for training goes on whatever the
  // disks say.
  void BeforeStep(const StepInfo& step, const Then<absl::Status>& then);
  bool has_snapshot() const { return snapshot_.has_value(); }
  // If it has one.
  void AwaitSnapshot(const Then<>& then);
  void AddTo(Evidence& evidence) const;
  void AfterVote(const Verdict& verdict);
  // For a step that has failed, or may have ended with no vote.
  void DropSnapshot();
  // In the middle of a step, before a sole survivor takes the samples of those that it has lost.
  // It fails if a save is due and the state is not `whole`. With `samples_suspect` one is due
  // whatever it costs.
  void SaveAsSurvivor(bool whole, bool samples_suspect, const Then<absl::Status>& then);

  // Saves the present version on disk, unless that has been done.
  void Save(Then<Outcome> then) { SaveAndWait({}, std::move(then)); }
  // Saves a state that may not be whole, where no run resumes from it unasked.
  void SaveAside(const std::string& why, const Then<absl::Status>& then);
  // The program may change the state, though the version stays.
  void Invalidate() { saved_.clear(); }
  // For a replica that has left: completes a write that is under way, unless its disk has stalled.
  void CompleteWrite(const Then<>& then);

 private:
  bool has_place() const { return has_folder() || store_ != 0; }
  // A version that no quorum has committed is a first state, or has just come from a checkpoint.
  bool is_new_work() const { return rules_.version()->committed_by.counter > 0; }
  bool IsSavedOrUnderWay(Folder folder) const;
  action::BeginSnapshot SnapshotFor(std::optional<Folder> folder) const;

  void BeginStep(bool sole_holder, bool trial, const Then<absl::Status>& then);
  bool WantsCheckpoint() const;
  void BeginStepSnapshot(const Then<absl::Status>& then);
  void SaveAtRisk(const Then<absl::Status>& then);

  void SaveAndWait(const Writing::Wait& wait, Then<Outcome> then);
  void TryFolder(size_t index);
  void WriteTo(size_t index);
  void Finish(const absl::Status& anywhere);

  void BeginSnapshot(const action::BeginSnapshot& snapshot, const Then<result::Snapshot>& then);
  void KeepSnapshot();
  void RejectSnapshot(absl::string_view why);
  // Begins, awaits and keeps one.
  void TakeSnapshot(const action::BeginSnapshot& snapshot, absl::Duration patience,
                    const Then<result::Snapshot>& then);
  // As Writing::Advance, and takes note of a write that is over.
  void FollowWrite(const Writing::Wait& wait, const Then<std::optional<Writing::Write>>& then);

  Sequence& sequence_;
  MemberRules& rules_;
  Membership& membership_;
  Writing& writing_;
  std::vector<Folder> folders_;
  uint32_t store_ = 0;
  SaveSchedule schedule_;
  QuorumId scheduled_for_;  // The last quorum that `schedule_` was told of.
  size_t next_folder_ = 0;  // For the next save in the background. Those before it have failed.
  bool reported_skip_ = false;
  bool changes_in_steps_ = false;  // The program seems to, and puts the state back before the vote.
  // What the latest write to each folder is of, unless that has failed or the state may differ.
  std::map<Folder, Version> saved_;
  std::optional<action::BeginSnapshot> snapshot_;  // Until it is kept or dropped.
  uint64_t digest_ = 0;

  // The SaveAndWait in progress.
  Writing::Wait wait_;
  Outcome outcome_;
  Then<Outcome> then_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_SAVING_H_
