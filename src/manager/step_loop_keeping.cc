// Keeping a step: taking its contributions to the next quorum when a member is lost.
//
// They go in rounds, and the shards settle each round together. Whichever of a shard's two threads
// comes first speaks for it: the training thread when it awaits the contributions, or the Mender at
// an interruption. The Mender also does so at a veto, after which the program may not await them.

#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "manager/step_loop.h"

namespace stayline {
namespace {

// As opposed to a timeout, say, after which the same members would only wait again.
bool IsLoss(const absl::Status& error) {
  return error.code() == kPeerLost || error.code() == kAborted;
}

}  // namespace

void StepLoop::Contribute(Buffer input, Buffer output, Average average) {
  const ReduceOp op = average == Average::kNone ? ReduceOp::kSum : ReduceOp::kAvg;
  if (const std::shared_ptr<OpenStep> step = open_step()) {
    step->Contribute(Operation::AllReduce(input, output, op),
                     {.weigh_by_samples = average == Average::kOverSamples, .gradient = true});
  }
}

void StepLoop::Contribute(Operation all_reduce) {
  if (const std::shared_ptr<OpenStep> step = open_step()) {
    step->Contribute(std::move(all_reduce), {});
  }
}

void StepLoop::StartKeeping(const std::shared_ptr<OpenStep>& step) {
  keeping_ = true;
  council_->shards().SetComputing(true);
  mender_.emplace(term_->interrupted(), step->vetoed(),
                  [this, step]() -> std::optional<std::stop_token> {
                    if (!SettleRound(*step, true)) return std::nullopt;
                    return term_->interrupted();
                  });
}

void StepLoop::JoinMender() {
  council_->shards().SetComputing(false);
  mender_.reset();
}

void StepLoop::StopKeeping(OpenStep& step) {
  JoinMender();
  if (keeping_) SettleRound(step, false);
}

absl::StatusOr<StepInfo> StepLoop::AwaitContributions() {
  const std::shared_ptr<OpenStep> open = open_step();
  if (open == nullptr) return NoOpenStep("AwaitContributions");
  JoinMender();
  if (!keeping_) open->Stay(open->Gather());
  while (keeping_) {
    open->SendContributions();
    SettleRound(*open, true);
  }
  RETURN_IF_ERROR(open->status());
  const StepInfo now = council_->With([this](protocol::MemberRules& rules) {
    return rules.keeping() ? rules.DescribeKept(assigned_) : assigned_;
  });
  const MutexLock lock(mutex_);
  return step_ = now;
}

bool StepLoop::SettleRound(OpenStep& step, bool wanted) {
  absl::Status failure = step.Gather();
  failure.Update(council_->shards().interruption(term_->id()));
  failure = council_->Explain(term_->id(), failure);
  // Siblings and peers may be waiting in operations that this shard will not finish.
  if (!failure.ok()) equipment_.group->Abort(std::string(failure.message()));
  const absl::Status loss =
      council_->LossToMend(failure, wanted && step.keepable() && (failure.ok() || IsLoss(failure)));
  if (!loss.ok()) {
    failure = Mend(loss);
    if (failure.ok()) {
      step.Move(term_->timeout());
      return true;
    }
  }
  step.Stay(failure);
  keeping_ = false;
  return false;
}

absl::Status StepLoop::Mend(const absl::Status& loss) {
  // The state stays as it is, so a joiner may heal to the end, and be in the next quorum.
  std::unique_ptr<heal::Source> source = term_->TakeSource();
  equipment_.group->Abort(std::string(loss.message()));
  // If all ballots come then nobody is lost, and they say why the step has failed.
  protocol::Verdict verdict = term_->Vote(intent_, {loss, {.choice = protocol::Choice::kFailed}});
  absl::Status& reason = verdict.outcome.reason;
  ++failures_in_a_row_;
  EndTerm(reason);
  if (!verdict.counted && IsLoss(reason)) {
    const absl::Status joined = AwaitKeepers(source);
    if (joined.ok()) {
      if (shard_ == 0) {
        LogInfo(name_.text, " keeps step ", assigned_.number.value(), " after ", reason.message());
      }
      return joined;
    }
    reason = Reword(reason,
                    absl::StrCat(reason.message(), "; the step is not kept: ", joined.message()));
  }
  return early_verdict_.emplace(std::move(verdict)).outcome.reason;
}

absl::Status StepLoop::AwaitKeepers(std::unique_ptr<heal::Source>& source) {
  const protocol::Intent intent = {.assigned_by = assigned_.quorum, .underway = true};
  absl::Time deadline = SteadyNow() + equipment_.patience();
  for (absl::Status failure;;) {
    BackOff();
    ASSIGN_OR_RETURN(const protocol::QuorumSlot slot,
                     council_->AwaitQuorum(intent, failure, deadline));
    source.reset();
    failure = council_->With([this](auto& rules) { return rules.CheckCanKeep(assigned_.quorum); });
    if (!failure.ok()) {
      GiveUp(failure);
      return failure;
    }
    failure = BeginTerm(slot);
    if (failure.ok() || !MayAskAgain(failure)) return failure;
  }
}

}  // namespace stayline
