// The part of a ReplicaMachine that writes checkpoints: to the job's folder, or failing that to the
// run's own. save_schedule.h says when the leader saves while the job trains, and ending.h when a
// replica saves because it may be the last to hold the state.

#ifndef STAYLINE_PROTOCOL_SAVING_H_
#define STAYLINE_PROTOCOL_SAVING_H_

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "protocol/member_rules.h"
#include "protocol/membership.h"
#include "protocol/save_schedule.h"
#include "protocol/sequence.h"

namespace stayline::protocol {

class Saving {
 public:
  struct Outcome {
    absl::Status captured = {};  // An error of a hook, after which no folder was tried.
    absl::Status as_asked = {};  // OK too if the job has no folder.
    absl::Status anywhere = {};
  };

  Saving(Sequence& sequence, MemberRules& rules, Membership& membership)
      : sequence_(sequence), rules_(rules), membership_(membership) {}

  void SetFolders(std::vector<Folder> folders) { folders_ = std::move(folders); }
  // A replica with no folder for the job takes that of the quorum that it has been offered.
  void AdoptJobFolder();
  bool has_folder() const { return !folders_.empty(); }
  bool has_job_folder() const { return std::ranges::count(folders_, Folder::kJob) > 0; }

  // Before each training step opens. It fails only if a hook does, for training goes on whatever
  // the disks say.
  void SaveIfDue(Step step, const Then<absl::Status>& then);
  // Whether this replica means to save what `step` leads to, which the members must audit first.
  bool SavesAfter(Step step) const { return schedule_.SavesAfter({step, rules_.slot()->leads()}); }
  // In the middle of a step, before a sole survivor takes the samples of those that it has lost.
  // It fails if a save is due and the state is not `whole`. With `samples_suspect` one is due
  // whatever it costs.
  void SaveAsSurvivor(bool whole, bool samples_suspect, const Then<absl::Status>& then);

  // Saves the present version, unless that has been done.
  void Save(Then<Outcome> then);
  // Saves a state that may not be whole, where no run resumes from it unasked.
  void SaveAside(const std::string& why, const Then<absl::Status>& then);
  // The program may change the state, though the version stays.
  void Invalidate() { saved_.clear(); }

 private:
  // Whether a folder's newest checkpoint is of step `from` or later, and whole on all shards.
  void FindWhole(Step from, const Then<bool>& then);
  void SaveIfSound(bool sole_holder, const Then<absl::Status>& then);
  void SaveOnSchedule(const Then<absl::Status>& then);
  void TryFolder(size_t index);
  void WriteTo(size_t index);
  void OnSaved();
  void Finish();
  // For a state that has been captured. The result has the file's path.
  void Write(Folder folder, const Then<result::Done>& then);
  void Prune(Folder folder, const Then<>& then);
  // Keeps the newest `keep` of `older` that are whole.
  void KeepWhole(Folder folder, std::vector<Version> older, int keep, const Version& oldest_kept,
                 const Then<>& then);

  Sequence& sequence_;
  MemberRules& rules_;
  Membership& membership_;
  std::vector<Folder> folders_;
  SaveSchedule schedule_;
  QuorumId scheduled_for_;  // The last quorum that `schedule_` was told of.
  std::map<Folder, Version> saved_;

  // The Save in progress.
  bool captured_ = false;
  Outcome outcome_;
  Then<Outcome> then_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_SAVING_H_
