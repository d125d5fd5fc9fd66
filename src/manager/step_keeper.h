// Takes an open step's contributions to the next quorum when a member is lost.
//
// They go in rounds, one for each quorum, and each round ends with a SettleContributions call on
// all shards. Whichever of a shard's two threads comes first makes it: the training thread when it
// awaits the contributions, or one of this object's when the quorum is interrupted. That one also
// does so at a veto, after which the program may not await them.

#ifndef STAYLINE_MANAGER_STEP_KEEPER_H_
#define STAYLINE_MANAGER_STEP_KEEPER_H_

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <thread>

#include "base/mutex.h"
#include "manager/open_step.h"
#include "manager/shard_driver.h"

namespace stayline {

// For the training thread. From its construction until Await or Cancel, and again after MakeUp, it
// is this object that makes the driver's calls.
class StepKeeper {
 public:
  StepKeeper(ShardDriver& driver, std::shared_ptr<OpenStep> step);
  // Waits for a call that has begun in the background.
  ~StepKeeper() { Disarm(); }

  // Waits until the contributions are in, have failed for good, or lack a share that is to be made
  // up. Returns the step as it is then, unless it could not be kept.
  std::optional<StepInfo> Await();
  // In that last case: brings the survivors together, through any further losses, as in
  // Manager::MakeUp. On success the next round begins.
  absl::StatusOr<StepInfo> MakeUp(const std::vector<int64_t>& note, bool whole,
                                  const std::function<absl::Status(const Survivors&)>& divide);
  // Unless it is, after Await, the step is incomplete.
  bool settled() const { return settled_; }
  bool armed() const { return on_veto_.has_value(); }
  // Ends the round without another.
  void Cancel();
  // No call begins in the background after this. Returns whether one is running.
  bool Disarm();

 private:
  using Callback = std::stop_callback<std::function<void()>>;

  void Arm();
  void Wake();
  void Run();
  void TakeOver();
  // Sets `settled_` unless the step has moved, which it does only if that is `keepable`, or can be
  // made up. Returns whether it can. `call` has what is known besides the round's own result.
  bool SettleRound(protocol::call::SettleContributions call);
  bool SettleRound(bool keepable) { return SettleRound({.keepable = keepable}); }

  ShardDriver& driver_;
  const std::shared_ptr<OpenStep> step_;

  // The background thread's until it is joined.
  bool settled_ = false;
  protocol::action::Return latest_;  // The machine's last word on the step.

  Mutex mutex_;
  CondVar changed_;
  bool due_ ABSL_GUARDED_BY(mutex_) = false;
  bool calling_ ABSL_GUARDED_BY(mutex_) = false;
  bool disarmed_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread thread_;  // From the first Wake.
  std::optional<Callback> on_interruption_;
  std::optional<Callback> on_veto_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_STEP_KEEPER_H_
