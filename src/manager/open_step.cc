#include "manager/open_step.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"

#include "base/status.h"
#include "group/promise.h"
#include "group/shape.h"

namespace stayline {

using protocol::Choice;

OpenStep::OpenStep(const StepInfo& info, ProcessGroup& group, absl::Duration timeout, bool moved,
                   GradientCheck::Options check)
    : group_(group),
      contributes_(info.contributes),
      read_only_(info.read_only),
      sharded_(info.shard_count > 1),
      gradient_check_(check),
      timeout_(timeout),
      result_{.evidence = {.samples = info.contributes ? 1 : 0}},
      keepable_(info.keepable),
      moved_(moved) {
  stream_waits_.emplace([this](const StreamWait& wait) {
    const MutexLock lock(others_mutex_);
    std::deque<Work>& works = of_other_groups_;
    while (!works.empty() && works.front().done() && works.front().Wait().ok()) works.pop_front();
    works.push_back(wait.work);
  });
}

void OpenStep::ReportSamples(int64_t samples) {
  const MutexLock lock(mutex_);
  const int64_t counted = contributes_ ? samples : 0;
  if (samples < 0 || samples > kMaxWeight) {
    Fail(Error(kBadArgument, "ReportSamples was given ", samples), Choice::kVeto);
  } else if (samples_final_ && counted != result_.evidence.samples) {
    Fail(Error(kBadArgument, "ReportSamples must come before the step's first reduction"),
         Choice::kVeto);
  } else {
    result_.evidence.samples = counted;
  }
}

Work OpenStep::Submit(Operation operation, Role role) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return Work(Error(kBadArgument, Name(operation.kind), " came after Commit"));
    if (moved_ || (keepable_ && gathering_)) {
      Fail(Error(kAborted, "a member is lost, and the step cannot be kept, for its ",
                 Name(operation.kind), " comes before the contributions are in"),
           Choice::kFailed);
    }
    keepable_ = false;
    touched_ |= !result_.error.ok();
    if (!result_.error.ok()) return Work(result_.error);
    Weigh(operation, role.weigh_by_samples);
    operation.timeout = operation.timeout.value_or(timeout_);
    ++submitting_;
  }
  return Launch(std::move(operation), role, false);
}

void OpenStep::Contribute(Operation operation, Role role) {
  {
    const MutexLock lock(mutex_);
    touched_ = true;
    if (operation.kind != OpKind::kAllReduce) {
      Fail(Error(kBadArgument, "a contribution is an all_reduce, and this is a ",
                 Name(operation.kind)),
           Choice::kVeto);
    } else if (keepable_ && operation.input.count > 0 &&
               operation.input.data == operation.output.data) {
      Fail(Error(kBadArgument, "with keep_steps, a contribution's output must not be its input"),
           Choice::kVeto);
    }
    Weigh(operation, role.weigh_by_samples);
    contributions_.emplace_back(std::move(operation), role);
    if (holds_back_) return;
  }
  SendContributions();
}

void OpenStep::SendContributions() {
  for (;;) {
    Operation next;
    Role role;
    {
      const MutexLock lock(mutex_);
      if (gathering_ || !result_.error.ok() || sent_ == contributions_.size()) return;
      std::tie(next, role) = contributions_[sent_++];
      next.timeout = next.timeout.value_or(timeout_);
      ++submitting_;
    }
    Launch(std::move(next), role, true);
  }
}

Work OpenStep::Launch(Operation operation, Role role, bool contribution) {
  const bool blocking = operation.blocking;
  Work work = role.gradient && !read_only_ ? gradient_check_.Submit(group_, std::move(operation))
                                           : group_.Submit(std::move(operation));
  Promise::MarkVotedOn(work);
  // The caller of a blocking operation sees a refusal, and may have another way. Anybody else might
  // take the buffer for a result, so Commit has to say it.
  const bool refusal_seen = !contribution && blocking && work.done() && IsMisuse(work.Wait());
  const MutexLock lock(mutex_);
  if (!refusal_seen) works_.push_back(work);
  if (contribution) round_.push_back(work);
  touched_ |= !refusal_seen;
  if (--submitting_ == 0) submitted_.NotifyAll();
  return work;
}

absl::Status OpenStep::Gather() {
  std::vector<Work> round;
  {
    const MutexLock lock(mutex_);
    gathering_ = true;
    while (submitting_ > 0) submitted_.Wait(mutex_);
    FailIfRefused(round_);
    round.swap(round_);
  }
  absl::Status failure;
  for (const Work& work : round) failure.Update(work.Wait());
  failure.Update(group_.status());
  return failure;
}

bool OpenStep::keepable() const {
  const MutexLock lock(mutex_);
  return keepable_ && result_.error.ok();
}

void OpenStep::Move(absl::Duration timeout) {
  const MutexLock lock(mutex_);
  timeout_ = timeout;
  works_.clear();
  gradient_check_.Reset();
  sent_ = 0;
  gathering_ = false;
  moved_ = true;
  holds_back_ = sharded_;
  // The abort that went with this error may have come before the group was configured.
  if (!result_.error.ok()) group_.Abort(std::string(result_.error.message()));
}

void OpenStep::Stay(const absl::Status& failure) {
  std::vector<std::pair<Operation, Role>> released;  // After the lock.
  const MutexLock lock(mutex_);
  Fail(failure, Choice::kFailed);
  released.swap(contributions_);
  sent_ = 0;
  keepable_ = gathering_ = moved_ = holds_back_ = false;
}

void OpenStep::Weigh(Operation& operation, bool by_samples) {
  for (Operation& member : operation.batch) Weigh(member, by_samples);
  if (!IsReduction(operation.kind)) return;
  samples_final_ = true;
  if (by_samples || result_.evidence.samples == 0) operation.weight = result_.evidence.samples;
}

bool OpenStep::Veto(const absl::Status& error) {
  const absl::Cleanup tell = [this] { vetoed_.request_stop(); };  // After the lock.
  const MutexLock lock(mutex_);
  touched_ = true;
  Fail(protocol::VetoFor(error), Choice::kVeto);
  return !closed_;
}

absl::Status OpenStep::status() const {
  const MutexLock lock(mutex_);
  return result_.error.ok() && !keepable_ ? group_.status() : result_.error;
}

bool OpenStep::touched() const {
  const MutexLock lock(mutex_);
  return touched_ || result_.evidence.choice == Choice::kVeto;
}

bool OpenStep::waiting() const {
  const MutexLock lock(mutex_);
  return closing_ || gathering_ || submitting_ > 0 || !std::ranges::all_of(works_, &Work::done);
}

absl::Status OpenStep::AwaitOtherGroups() {
  std::deque<Work> works;
  {
    const MutexLock lock(others_mutex_);
    works.swap(of_other_groups_);
  }
  for (const Work& work : works) {
    const absl::Status result = work.Wait();
    // Its code, and whom it suspects, would be taken to be about the quorum's members.
    if (result.ok()) continue;
    return Error(kAborted,
                 "an operation of another group, whose output was used: ", result.message());
  }
  return absl::OkStatus();
}

OpenStep::Result OpenStep::Close() {
  Result result = AwaitOperations();
  stream_waits_.reset();
  if (result.error.ok()) {
    result.error = AwaitOtherGroups();
    if (!result.error.ok()) result.evidence.choice = Choice::kFailed;
  }
  if (!result.error.ok()) return result;
  const absl::StatusOr<protocol::GradientState> gradient = gradient_check_.Finish();
  result.error = gradient.status();
  result.evidence.gradient = gradient.value_or(protocol::GradientState::kFinite);
  if (!gradient.ok()) result.evidence.choice = Choice::kFailed;
  return result;
}

OpenStep::Result OpenStep::AwaitOperations() {
  // Callbacks and other threads may add operations meanwhile, and those belong to the step too.
  for (;;) {
    std::vector<Work> works;
    {
      const MutexLock lock(mutex_);
      closing_ = true;
      while (submitting_ > 0) submitted_.Wait(mutex_);
      works.swap(works_);
      FailIfRefused(works);
      if (works.empty()) {
        // A group that swallows errors shows them only here.
        Fail(group_.status(), Choice::kFailed);
        closed_ = true;
        return result_;
      }
    }
    for (const Work& work : works) {
      const absl::Status result = Promise::WaitWithCallbacks(work);
      const MutexLock lock(mutex_);
      Fail(result, Choice::kFailed);
    }
  }
}

void OpenStep::FailIfRefused(const std::vector<Work>& works) {
  for (const Work& work : works) {
    if (work.done() && IsMisuse(work.Wait())) Fail(work.Wait(), Choice::kVeto);
  }
}

void OpenStep::Fail(const absl::Status& error, Choice choice) {
  if (error.ok() || closed_ || !result_.error.ok()) return;
  result_.error = error;
  result_.evidence.choice = choice;
  group_.Abort(std::string(error.message()));
}

}  // namespace stayline
