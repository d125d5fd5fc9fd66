#include "manager/step_keeper.h"

#include <string>
#include <utility>

namespace stayline {

StepKeeper::StepKeeper(ShardDriver& driver, std::shared_ptr<OpenStep> step)
    : driver_(driver), step_(std::move(step)) {
  driver_.shards().SetComputing(true);
  on_interruption_.emplace(driver_.executor().session()->interrupted(), [this] { Wake(); });
  on_veto_.emplace(step_->vetoed(), [this] { Wake(); });
}

std::optional<StepInfo> StepKeeper::Await() {
  TakeOver();
  while (!settled_) {
    step_->SendContributions();
    SettleRound(true);
  }
  return as_settled_;
}

void StepKeeper::Cancel() {
  TakeOver();
  if (!settled_) SettleRound(false);
}

bool StepKeeper::Disarm() {
  const MutexLock lock(mutex_);
  disarmed_ = true;
  changed_.NotifyAll();
  return calling_;
}

void StepKeeper::TakeOver() {
  driver_.shards().SetComputing(false);
  Disarm();
  if (thread_.joinable()) thread_.join();
}

void StepKeeper::Wake() {
  const MutexLock lock(mutex_);
  if (disarmed_) return;
  due_ = true;
  changed_.NotifyAll();
  if (!thread_.joinable()) thread_ = std::jthread([this] { Run(); });
}

void StepKeeper::Run() {
  std::optional<Callback> on_next_interruption;
  for (;;) {
    {
      const MutexLock lock(mutex_);
      calling_ = false;
      while (!due_ && !disarmed_) changed_.Wait(mutex_);
      if (disarmed_ || settled_) return;
      due_ = false;
      calling_ = true;
    }
    SettleRound(true);
    if (settled_) continue;
    on_next_interruption.emplace(driver_.executor().session()->interrupted(), [this] { Wake(); });
  }
}

void StepKeeper::SettleRound(bool wanted) {
  Executor& executor = driver_.executor();
  absl::Status failure = step_->Gather();
  failure.Update(driver_.shards().interruption(executor.session()->id()));
  failure = executor.session()->Explain(failure);
  // Siblings and peers may be waiting in operations that this shard will not finish.
  if (!failure.ok()) executor.resources().endpoints.group->Abort(std::string(failure.message()));
  const bool keepable = wanted && step_->keepable() && (failure.ok() || protocol::IsLoss(failure));
  protocol::action::Return answer =
      driver_.Call(protocol::call::SettleContributions{failure, keepable});
  if (answer.moved) return step_->Move(executor.step_timeout());
  step_->Stay(answer.status.ok() ? failure : answer.status);
  as_settled_ = std::move(answer.step);
  settled_ = true;
}

}  // namespace stayline
