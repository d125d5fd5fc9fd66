#ifndef STAYLINE_MANAGER_STEP_LOOP_H_
#define STAYLINE_MANAGER_STEP_LOOP_H_

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "manager/auditor.h"
#include "manager/bad_samples.h"
#include "manager/checkpoint_loader.h"
#include "manager/checkpoint_saver.h"
#include "manager/council.h"
#include "manager/mender.h"
#include "manager/open_step.h"
#include "manager/save_schedule.h"
#include "manager/term.h"
#include "stayline/manager.h"

namespace stayline {

// The Manager. It only puts things in order: the Council gets it a quorum, a Term lives through
// that quorum, and an OpenStep tracks each step's operations.
class StepLoop final : public Manager {
 public:
  StepLoop(const ManagerOptions& options, Equipment equipment, std::unique_ptr<Council> council);
  ~StepLoop() override;

  absl::Status RegisterBuffer(const std::string& name, Buffer buffer, StateKind kind) override;
  absl::Status RegisterState(const std::string& name, StateHooks hooks) override;
  absl::Status RegisterSetting(const std::string& name, std::string value) override;
  absl::Status RegisterSamples(SampleHooks hooks) override;
  absl::Status SetInitialStep(Step step) override;
  void OnCommit(std::function<void(const StepInfo&, const StepOutcome&)> hook) override;

  absl::StatusOr<StepInfo> StartStep() override;
  absl::StatusOr<StepInfo> StartReadOnlyStep(const std::string& label) override;
  void ReportSamples(int64_t samples) override;
  Work AllReduce(Buffer buffer, Average average) override;
  Work Submit(Operation operation) override;
  void Contribute(Buffer input, Buffer output, Average average) override;
  void Contribute(Operation all_reduce) override;
  absl::StatusOr<StepInfo> AwaitContributions() override;
  void ReportError(const absl::Status& error) override;
  void ReportNonFinite(bool own) override;
  void RequireEqual(const std::string& name, std::string value) override;
  absl::Status step_status() const override;
  std::string FlightRecord() const override { return equipment_.group->FlightRecord(); }
  StepInfo step() const override;
  absl::StatusOr<StepOutcome> Commit() override;

  absl::Status AwaitChange(absl::Duration timeout) override;
  void Leave() override;
  absl::Status Abandon(const absl::Status& reason, std::optional<bool> whole) override;
  void StopJob(const absl::Status& reason) override;
  void SetShrinkOnly(bool shrink_only) override;
  void SetSlack(absl::Duration slack) override;
  absl::Status Finish(bool audit) override;

 private:
  static absl::Status NoOpenStep(absl::string_view what);

  absl::StatusOr<StepInfo> Start(const protocol::Intent& intent);
  // What precedes a training step that has been planned: a stop, or a save.
  absl::Status PrepareToTrain(const StepInfo& step);
  absl::Status SaveIfDue(const StepInfo& step);
  Work SubmitToStep(Operation operation, OpenStep::Role role);
  absl::Status CheckCanRegister(const std::string& name) const;

  // In step_loop_terms.cc.
  //
  // Describes this replica's state and handles, the first time that it is called.
  absl::Status Introduce();
  // Returns once `term_` is fit for a step: connected, healed and not revoked.
  absl::Status AwaitTerm(const protocol::Intent& intent, absl::Time& deadline);
  // Returns once a term has begun, or a checkpoint has been loaded. `failure` ended the last.
  absl::Status AwaitNewTerm(const protocol::Intent& intent, absl::Status failure,
                            absl::Time& deadline);
  absl::StatusOr<protocol::QuorumSlot> AwaitSlot(const protocol::Intent& intent,
                                                 const absl::Status& failure, absl::Time& deadline);
  // A vote with no step, which may end the term. It fails only if a hook does.
  absl::Status AuditBeforeSaving();
  // Whether to try for another quorum after this failure to begin a term. If so, counts it.
  bool MayAskAgain(const absl::Status& failure);
  absl::Status BeginTerm(const protocol::QuorumSlot& slot);
  // Gives the slot up for a newer checkpoint if there is one, and returns whether it did.
  absl::StatusOr<bool> PreferCheckpoint(const protocol::QuorumSlot& slot);
  void EndTerm(const absl::Status& reason);
  void GiveUp(const absl::Status& reason);
  // Slows down a replica whose quorums keep failing, so that it does not flood the others.
  void BackOff() const;

  // In step_loop_ending.cc.
  //
  // For a replica that is out of the job, or is to go now. Returns why.
  absl::Status Retire();
  // For one that stays in the job, though its program may now end. Returns `reason`.
  absl::Status StopWaiting(const absl::Status& reason);
  // Saves the state if it is whole and nobody else has it, and if that fails tries again until
  // `deadline`. The replica must have no slot.
  absl::Status SecureState(absl::Time deadline = absl::InfinitePast());
  // For a read-only step that has got no quorum: whether the replica has to take it by itself,
  // since it cannot save before the program has come to a training step.
  bool GoesOnAlone();
  // Tells everybody that the job stops, and has the replica leave.
  void AnnounceStop(Step step, const absl::Status& reason);
  absl::Status Stop(const absl::Status& reason);
  absl::Status VoteToFinish(bool audit);
  absl::Status SaveLastState(StepInfo& last);
  absl::Status TakeTurnAtFinish(bool first);
  absl::Status SaveAside(absl::string_view why);
  void SetStage(const absl::Status& ending) const;

  // In step_loop_keeping.cc.
  void StartKeeping(const std::shared_ptr<OpenStep>& step);
  void JoinMender();
  void StopKeeping(OpenStep& step);
  // Returns whether the step has moved to another quorum, which it does only if that is `wanted`.
  bool SettleRound(OpenStep& step, bool wanted);
  // Ends the term, and begins one in which the step goes on; or else sets `early_verdict_`.
  absl::Status Mend(const absl::Status& loss);
  absl::Status AwaitKeepers(std::unique_ptr<heal::Source>& source);

  // Votes, and ends the term if that is the verdict. A vote that fails is a verdict of no.
  protocol::Verdict Vote(const protocol::Intent& intent, const OpenStep::Result& own);
  // Tells of what the vote on `step` has found, and has the replica leave if the job is to stop.
  void ActOnFinding(Step step, protocol::Verdict& verdict);
  void Report(QuorumId quorum, const protocol::Verdict& verdict);

  void SetStep(const StepInfo& step);
  std::shared_ptr<OpenStep> open_step() const;
  // Closes the open step, if there is one, and returns how it went on this replica.
  std::optional<OpenStep::Result> CloseStep();
  absl::Status DropUntouchedStep();

  const ReplicaName name_;
  const int shard_;
  const int64_t audit_steps_;

  // The training thread's.
  std::optional<Mender> mender_;
  absl::Duration next_slack_;

  // Likewise, but lent to `mender_` while there is one.
  Equipment equipment_;
  const std::unique_ptr<Council> council_;
  CheckpointLoader loader_;
  CheckpointSaver saver_;
  SaveSchedule schedule_;
  BadSamples bad_samples_;
  Auditor auditor_;
  std::optional<Term> term_;
  std::vector<std::function<void(const StepInfo&, const StepOutcome&)>> commit_hooks_;
  protocol::Intent intent_;  // Of the open step.
  StepInfo assigned_;        // Likewise, as the program first got it.
  bool keeping_ = false;     // Its contributions have a round to settle.
  std::optional<protocol::Verdict> early_verdict_;
  bool started_ = false;
  std::set<int> gpus_of_state_;
  bool holds_final_state_ = false;
  QuorumId scheduled_for_;  // The last quorum that `schedule_` was told of.
  bool whole_ = false;      // The state is as the start of a training step has found it.
  bool lost_peer_ = false;  // A quorum of several has failed since the last training step began.
  std::optional<absl::Time> alone_since_;  // If the last terms were for lack of a quorum.
  absl::Status stop_;                      // Of StopJob.
  std::vector<std::string> skips_;  // The samples that the open step is the first to leave out.
  // What has replaced the state most recently, since the last step was opened.
  enum class Origin : uint8_t { kNone, kPeers, kCheckpoint } origin_ = Origin::kNone;
  int failures_in_a_row_ = 0;
  bool retries_non_finite_ = false;  // The last step's gradient was not finite.

  mutable Mutex mutex_;
  StepInfo step_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<OpenStep> open_step_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_STEP_LOOP_H_
