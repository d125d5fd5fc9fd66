#include "manager/step_keeper.h"

#include <string>
#include <utility>

#include "base/status.h"

namespace stayline {

StepKeeper::StepKeeper(ShardDriver& driver, std::shared_ptr<OpenStep> step)
    : driver_(driver), step_(std::move(step)) {
  Arm();
}

void StepKeeper::Arm() {
  driver_.shards().SetComputing(true);
  {
    const MutexLock lock(mutex_);
    due_ = calling_ = disarmed_ = false;
  }
  on_interruption_.emplace(driver_.executor().session()->interrupted(), [this] { Wake(); });
  on_veto_.emplace(step_->vetoed(), [this] { Wake(); });
}

std::optional<StepInfo> StepKeeper::Await() {
  TakeOver();
  while (!settled_ && !step_->incomplete()) {
    step_->SendContributions();
    SettleRound(true);
  }
  return latest_.step;
}

absl::StatusOr<StepInfo> StepKeeper::MakeUp(
    const std::vector<int64_t>& note, bool whole,
    const std::function<absl::Status(const Survivors&)>& divide) {
  while (!settled_) {
    // The exchange may fail on some shards only, so it too ends with a call on all.
    absl::StatusOr<Survivors> survivors = step_->Regroup(note, latest_.partly_averaged);
    if (!SettleRound(
            {.failure = survivors.status(), .keepable = true, .makes_up = true, .whole = whole}))
      continue;
    for (size_t rank = 0; rank < survivors->members.size(); ++rank) {
      survivors->members[rank].name = latest_.step->members[rank];
    }
    if (const absl::Status divided = divide(*survivors); !divided.ok()) {
      step_->Stay(Annotate(divided, "a member is lost, and the step is retried"));
      settled_ = true;
      break;
    }
    step_->Resume(survivors->finished);
    StepInfo step = *latest_.step;
    Arm();
    return step;
  }
  return step_->status();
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
  on_interruption_.reset();
  on_veto_.reset();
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

bool StepKeeper::SettleRound(protocol::call::SettleContributions call) {
  Executor& executor = driver_.executor();
  absl::Status& failure = call.failure;
  failure.Update(step_->Gather());
  failure.Update(driver_.shards().interruption(executor.session()->id()));
  failure = executor.session()->Explain(failure);
  // Siblings and peers may be waiting in operations that this shard will not finish.
  if (!failure.ok()) executor.resources().endpoints.group->Abort(std::string(failure.message()));

  call.keepable &= step_->keepable() && (failure.ok() || protocol::IsLoss(failure));
  call.partly_averaged = step_->partly_averaged();
  latest_ = driver_.Call(call);
  if (latest_.moved) {
    step_->Move(executor.step_timeout());
  } else if (!latest_.makes_up) {
    step_->Stay(latest_.status.ok() ? failure : latest_.status);
    settled_ = true;
  }
  return latest_.makes_up;
}

}  // namespace stayline
