// A replica's side of the protocol: which quorum to take, how to vote, and when its version moves.
// These are the facts and the rules that hold in whatever order things happen. ReplicaMachine has
// the order: it feeds them events, and sends the messages that they return. For one thread at a
// time.

#ifndef STAYLINE_PROTOCOL_MEMBER_RULES_H_
#define STAYLINE_PROTOCOL_MEMBER_RULES_H_

#include <climits>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

#include "protocol/audit.h"
#include "protocol/messages.h"
#include "protocol/vote.h"
#include "protocol/work_assignment.h"
#include "stayline/step.h"

namespace stayline::protocol {

// A replica's place in a quorum.
struct QuorumSlot {
  std::shared_ptr<const Quorum> quorum;
  Rank rank;

  const Member& self() const { return quorum->members[rank]; }
  // It saves the checkpoints, also while the program's leader is away.
  bool leads() const { return rank == quorum->leader; }
};

// What the members have said of snapshots in the last training step that committed.
struct SnapshotPlan {
  SnapshotWish wish = SnapshotWish::kIndifferent;
  bool somebody_saves = false;
  // In `quorum`, one member copies the state for each launcher: the leader for its own, else the
  // first. So does each that has none, for a checkpoint. They divide the writing of that.
  QuorumId quorum;
  int copiers = 1;
  std::optional<int> place;  // Of this replica among them. The leader's is 0.
};

class MemberRules {
 public:
  // `identity.standing.version` is the version that the replica starts with. It leaves once it has
  // spoilt `max_vetoes` steps in a row.
  explicit MemberRules(Hello identity, int max_vetoes = INT_MAX);

  const ReplicaName& name() const { return identity_.replica; }
  // Empty while the state is half overwritten, or damaged.
  const std::optional<Version>& version() const { return version_; }
  // Set from an offer's acceptance until ExitQuorum.
  const std::optional<QuorumSlot>& slot() const { return slot_; }
  bool IsIn(QuorumId id) const { return slot_.has_value() && slot_->quorum->id == id; }
  // Not OK once the slot is revoked.
  const absl::Status& revocation() const { return quorum_.revocation; }
  // It is revoked because this replica is late, and the others are to go on without it.
  bool is_left_out() const { return quorum_.left_out; }
  // Not OK once the replica is out of the job for good: finished, refused or left.
  const absl::Status& dismissal() const { return dismissal_; }
  // The lighthouse has said that the job finished at this replica's version.
  bool holds_final_state() const { return version_.has_value() && version_ == final_version_; }
  // Whether the next step is the last of the quorum, or there is none to take it in.
  bool change_is_due() const;
  // Why the lighthouse has not answered the latest request.
  const Waiting& waiting() const { return waiting_; }
  // Not OK if that request was to keep a step, or had `may_resume`, and the answer is no.
  const absl::Status& declined() const { return declined_; }

  // The link to the lighthouse.
  std::vector<Upward> OnConnected();
  void OnDisconnected();
  Heartbeat MakeHeartbeat() const;
  std::vector<Upward> OnMessage(const Downward& message);

  // Getting a slot. Ask only when there is none.
  Layout Describe(Layout layout, std::vector<Handles> shards);
  void set_may_resume(bool may) { may_resume_ = may; }  // As in Ready, also for a repeated one.
  Ready Ask(const Intent& intent);
  Withdraw StopAsking();
  void SetShrinkOnly(bool shrink_only) { shrink_only_ = shrink_only; }
  absl::Duration slack() const { return slack_; }
  void SetSlack(absl::Duration slack) { slack_ = slack; }
  LossPolicy on_loss() const { return on_loss_; }
  void SetLossPolicy(LossPolicy policy) { on_loss_ = policy; }
  void SetAssignsSamples() { assigns_samples_ = true; }
  // The replica's own settings, and from each quorum on what they lack of the job's.
  const CheckpointPolicy& checkpoints() const { return checkpoints_; }
  void SetCheckpoints(CheckpointPolicy own) { checkpoints_ = std::move(own); }
  // No quorum is to start from the state that this replica has now.
  void AwaitFirstReplica() { unwanted_version_ = version_; }
  // Takes a slot that no lighthouse has offered, for one read-only step. That changes no state, and
  // lets the program get to a training step, where it can save.
  void EnterAlone(const Intent& intent, uint64_t nonce);

  // Healing, for a slot that does not hold the quorum's version. Between BeginOverwrite and Healed
  // the replica has no version.
  bool MustStage() const;
  void BeginOverwrite() { version_.reset(); }
  void NoteProgress() { ++progress_; }
  void Healed();
  // In place of Healed, with no slot. `nonce` is fresh: nothing says that two checkpoints are
  // equal.
  void LoadedCheckpoint(Step step, uint64_t nonce);

  // A step. CheckSlot says whether the slot is good for one; if not, ExitQuorum and ask again.
  absl::Status CheckSlot(const Intent& intent) const;
  // The same for a step that is underway. All members get the same answer.
  absl::Status CheckCanKeep(QuorumId assigned_by) const;
  // For a step that is kept, this and the verdict are in the terms of the quorum that assigned it.
  StepInfo Plan(const Intent& intent) const;
  // Whether a training step in this slot is one that is kept; and if so, that step as it is among
  // the present members.
  bool keeping() const {
    return !quorum_.in_lockstep && slot_->quorum->intent.assigned_by.has_value();
  }
  StepInfo DescribeKept(StepInfo step) const;
  // The step has failed for good, so its assignment is void.
  void DropStep() { assignment_.reset(); }
  // The step cannot commit, for a reason that lies with this replica.
  void CountVeto(const Intent& intent, const absl::Status& error);
  // For a trial: the length of the share that its samples are from.
  void SetShareSize(int64_t size) { quorum_.share_size = size; }
  // What to hash for the step's first ballot. The same on all members.
  AuditWindow audit_window(const Intent& intent) const;
  // The next vote that is no read-only one compares the whole state.
  void RequestAudit() { audit_.Request(); }
  // Whether the members are to vote on an audit before their next step that is not read-only, since
  // one of them is going to save. The same on all.
  bool audit_is_due() const { return quorum_.audit_is_due; }
  // Whether the whole of the present state has been found to be the majority's.
  bool audited() const { return version_.has_value() && audit_.passed_at(version_->step); }
  // From an audit that this replica has failed until it has healed.
  bool damaged() const { return audit_.damaged(); }
  const SnapshotPlan& snapshots() const { return snapshots_; }
  Ballot Vote(const Intent& intent, const Evidence& evidence) const;
  // Moves the version if the step commits, and gives it up if this replica's state is damaged. If
  // the verdict stops the job, Stop; and then, if it ends the quorum, ExitQuorum.
  Verdict OnBallots(std::span<const Ballot> ballots);
  void ExitQuorum(const std::string& reason, std::optional<FailureReport> failure = {});

  // Ending. After RequestLeave the next vote ends the quorum; once there is no slot, Depart.
  Leaving RequestLeave();
  bool leaving() const { return leaving_; }
  // It is leaving because it was asked to, and for no error.
  bool drained() const { return leaving_ && resignation_.ok(); }
  // Makes `error` the dismissal of a later Depart, in place of kLeft.
  void Resign(const absl::Status& error) { resignation_.Update(error); }
  // Both: the replica leaves, with `error`.
  void Stop(const absl::Status& error);
  Leave Depart(bool finished);
  // The job stops here, for what the quorum's offer has said.
  void AcceptStop();

  // Saving the state (G9). Before a replica departs or stops waiting, it hands over if it
  // `must_save`, as all do when the job finishes. The lighthouse then has it save, or releases it.
  // With no lighthouse it saves.
  bool must_save() const;
  Handover HandOver(bool finishing);
  bool awaits_handover() const { return awaits_handover_; }
  // Who has saved in this replica's place. A quorum that carries the state on has an empty name.
  const std::optional<ReplicaName>& released_by() const { return released_by_; }
  // The lighthouse has chosen this replica to save.
  bool chosen() const { return chosen_; }
  Saved OnSave(bool done);

 private:
  // What is known about the quorum of the present slot.
  struct QuorumState {
    bool in_lockstep = false;  // A step has committed, so all members have healed and move as one.
    bool settled = false;      // The last vote reached this member, and ended the quorum.
    bool change_wanted = false;
    bool joiner_coming = false;
    bool audit_is_due = false;
    bool has_audited = false;
    // The votes that would have ended the quorum, had that audit not been due.
    int ends_put_off = 0;
    bool lighthouse_lost = false;
    int64_t share_size = 0;
    std::optional<Attempt> attempt;
    AuditWindow window;
    std::vector<int> speeds;  // As in WorkAssignment.
    absl::Status revocation;
    bool left_out = false;
  };

  std::vector<Upward> OnOffer(const Offer& offer);
  bool Fits(const Quorum& quorum) const;
  void Enter(std::shared_ptr<const Quorum> quorum);
  bool WantsAudit(const Intent& intent) const;
  void OnFindings(std::span<const Ballot> ballots, const Verdict& verdict);
  void OnCommit(std::span<const Ballot> ballots, Verdict& verdict);
  void OnTrial(Verdict& verdict);
  void NoteAttempt(Attempt::Outcome outcome, const absl::Status& reason);
  bool in_trial(StepKind kind) const {
    return kind == StepKind::kTrain && slot_->quorum->trial.has_value();
  }
  void Refuse(const absl::Status& reason);
  void Dismiss(const absl::Status& reason);

  const Hello identity_;
  const int max_vetoes_;
  std::vector<Handles> shards_;
  std::optional<Layout> layout_;
  std::optional<Version> version_;
  std::optional<Version> unwanted_version_;
  AuditRecord audit_;
  uint64_t audited_to_ = 0;
  SnapshotPlan snapshots_;

  uint64_t sequence_ = 0;
  std::optional<Intent> asking_;
  Waiting waiting_;
  absl::Status declined_;
  LossPolicy on_loss_ = LossPolicy::kRetry;
  bool assigns_samples_ = false;
  bool may_resume_ = false;
  bool leads_ = false;
  CheckpointPolicy checkpoints_;
  bool shrink_only_ = false;
  absl::Duration slack_;
  uint64_t progress_ = 0;

  std::optional<QuorumSlot> slot_;
  QuorumState quorum_;
  Exit exit_;
  std::optional<WorkAssignment> assignment_;  // Of the next training step. It outlasts the slot.

  // A loop may take a read-only step after each training step, whatever came of that.
  std::map<StepKind, int> vetoes_in_a_row_;
  uint16_t non_finite_tries_ = 0;
  bool just_healed_ = false;  // No vote has been counted since.
  bool leaving_ = false;
  // Others train on with this state, or it has been saved, or nothing says that it is sound.
  bool needs_no_save_ = true;
  bool awaits_handover_ = false;
  bool chosen_ = false;
  std::optional<ReplicaName> released_by_;
  size_t bad_samples_known_ = 0;  // Of the present step.
  absl::Status resignation_;
  absl::Status dismissal_;
  bool refused_ = false;  // That is the lighthouse's, and says nothing of where the state is.
  std::optional<Version> final_version_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_MEMBER_RULES_H_
