// The Manager. It turns the program's calls into those of protocol/reports.h, which a ShardDriver
// takes to the replica's machine. Between StartStep and Commit the machine has nothing to do, and
// an OpenStep tracks the step's operations.

#ifndef STAYLINE_MANAGER_MANAGER_IMPL_H_
#define STAYLINE_MANAGER_MANAGER_IMPL_H_

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "manager/compute_timer.h"
#include "manager/open_step.h"
#include "manager/program_activity.h"
#include "manager/program_state.h"
#include "manager/shard_driver.h"
#include "manager/step_keeper.h"
#include "manager/stop_signals.h"
#include "stayline/manager.h"

namespace stayline {

class ManagerImpl final : public Manager {
 public:
  // `options` are resolved. Only shard 0 has a link.
  ManagerImpl(const ManagerOptions& options, Executor::Resources resources,
              shards::Connections siblings, std::unique_ptr<client::Link> link);
  ~ManagerImpl() override;

  // Waits for the other shards, and for the lighthouse's first answer.
  absl::Status Open();

  absl::Status RegisterBuffer(const std::string& name, Buffer buffer, StateKind kind) override;
  absl::Status RegisterState(const std::string& name, StateHooks hooks) override;
  absl::Status RegisterSetting(const std::string& name, std::string value) override;
  absl::Status RegisterSamples(SampleHooks hooks) override;
  absl::StatusOr<size_t> ExtendTally(size_t count) override;
  absl::Status SetInitialStep(Step step) override;
  void ExpectSteps(int64_t total) override;
  void OnCommit(std::function<void(const StepInfo&, const StepOutcome&)> hook) override;

  absl::StatusOr<StepInfo> StartStep() override;
  absl::StatusOr<StepInfo> StartReadOnlyStep(const std::string& label) override;
  void ReportSamples(int64_t samples) override;
  Work AllReduce(Buffer buffer, Average average) override;
  Work Submit(Operation operation) override;
  void SetLossPolicy(LossPolicy policy) override;
  void Contribute(Buffer input, Buffer output, Average average) override;
  Work Contribute(Operation all_reduce) override;
  absl::StatusOr<StepInfo> AwaitContributions() override;
  absl::Status MakeUp(const std::vector<int64_t>& note, bool whole,
                      const std::function<absl::Status(const Survivors&)>& divide) override;
  void ReportError(const absl::Status& error) override;
  void ReportNonFinite(bool own) override;
  void RequireEqual(const std::string& name, std::string value) override;
  void AddToTally(size_t place, std::span<const int64_t> values) override;
  absl::Status step_status() const override;
  std::string FlightRecord() const override { return group_->FlightRecord(); }
  StepInfo step() const override;
  absl::StatusOr<StepOutcome> Commit() override;

  absl::Status AwaitChange(absl::Duration timeout) override;
  void Leave() override { driver_.Post({protocol::Request::Kind::kLeave}); }
  absl::Status Abandon(const absl::Status& reason, std::optional<bool> whole) override;
  void StopJob(const absl::Status& reason) override;
  void SetShrinkOnly(bool shrink_only) override;
  void SetSlack(absl::Duration slack) override;
  absl::Status Finish(bool audit) override;

 private:
  absl::Status CheckCanRegister(const std::string& name) const;
  // Describes this shard's state and handles, the first time that it is called.
  absl::Status Introduce();
  // Drops a step that has issued nothing, and makes the call that Start and Finish have in common.
  protocol::action::Return Begin(const protocol::Intent& intent, bool whole);
  absl::StatusOr<StepInfo> Start(const protocol::Intent& intent);
  Work SubmitToStep(Operation operation, OpenStep::Role role);
  // From the first call on, the stop signals drain the replica, unless the options forbid it.
  void WatchSignals();

  // Makes `step` what step() says, for this shard.
  void Show(StepInfo step);
  std::shared_ptr<OpenStep> open_step() const { return activity_.open_step(); }
  // Closes the open step, if there is one, and returns how it went on this shard.
  std::optional<OpenStep::Result> CloseStep();

  const ManagerOptions options_;
  const std::shared_ptr<ProcessGroup> group_;
  const absl::Duration heartbeat_timeout_;  // Among the shards.
  const bool awaits_first_replica_;

  // The training thread's.
  ProgramState program_;
  std::vector<std::function<void(const StepInfo&, const StepOutcome&)>> commit_hooks_;
  std::set<int> gpus_of_state_;
  bool introduced_ = false;
  absl::Duration slack_;
  LossPolicy on_loss_;
  std::vector<int64_t> tally_;
  absl::Status stop_;           // Of StopJob.
  StepInfo assigned_;           // The open step, as the program first got it.
  bool audits_window_ = false;  // Of the open step.

  ComputeTimer timer_;
  ProgramActivity activity_;
  ShardDriver driver_;
  std::optional<StepKeeper> keeper_;  // While the open step can be kept.
  std::optional<StopSignalWatch> signals_;

  mutable Mutex mutex_;
  StepInfo step_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_MANAGER_IMPL_H_
