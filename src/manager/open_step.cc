#include "manager/open_step.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"

#include "base/status.h"
#include "device/memory.h"
#include "group/promise.h"
#include "group/shape.h"
#include "manager/regrouping.h"

namespace stayline {

using protocol::Choice;

OpenStep::OpenStep(const StepInfo& info, ProcessGroup& group, ComputeTimer& timer,
                   const Options& options)
    : group_(group),
      timer_(timer),
      contributes_(info.contributes),
      read_only_(info.read_only),
      sharded_(info.shard_count > 1),
      refuses_in_place_(options.refuses_in_place),
      gradient_check_(options.check),
      timeout_(options.timeout),
      result_{.evidence = {.samples = info.contributes ? 1 : 0}},
      on_loss_(options.on_loss),
      keepable_(info.keepable),
      moved_(options.moved),
      incomplete_(options.moved && options.on_loss == LossPolicy::kMakeUp) {
  timer_.Start();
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

bool OpenStep::SetLossPolicy(LossPolicy policy) {
  const MutexLock lock(mutex_);
  if (touched_ || !result_.error.ok()) return false;
  on_loss_ = policy;
  return keepable_ = true;
}

Work OpenStep::Submit(Operation operation, Role role) {
  Send(true);  // All members must submit in one order.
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
  // Its stream may be gone by the end of the step, and the host's time says little of a GPU's.
  if (OnGpu(operation.input)) timer_.Abandon();
  if (operation.blocking) timer_.Stop();
  return Launch(std::move(operation), role, std::nullopt);
}

Work OpenStep::Contribute(Operation operation, Role role) {
  const bool blocking = operation.blocking;
  // The host runs ahead of a GPU, so it would find every earlier contribution unfinished, and send
  // none of the later ones before the end.
  const bool on_gpu = OnGpu(operation.output);
  timer_.Follow(operation.input);
  if (blocking) timer_.Stop();
  {
    const MutexLock lock(mutex_);
    touched_ = true;
    if (operation.kind != OpKind::kAllReduce) {
      Fail(Error(kBadArgument, "a contribution is an all_reduce, and this is a ",
                 Name(operation.kind)),
           Choice::kVeto);
    } else if (keepable_ && refuses_in_place_ && Overlap(operation.input, operation.output)) {
      Fail(Error(kBadArgument, "with keep_steps, a contribution's output must not be its input"),
           Choice::kVeto);
    }
    Weigh(operation, role.weigh_by_samples);
    contributions_.Add(std::move(operation), role);
    if (holds_back_) return Work();
  }
  return Send(blocking || sharded_ || on_gpu);
}

void OpenStep::SendContributions() {
  timer_.Stop();
  {
    const MutexLock lock(mutex_);
    holds_back_ = false;
  }
  Send(true);
}

Work OpenStep::Send(bool wait) {
  Work last;
  for (std::optional<Work> obstacle;;) {
    if (obstacle.has_value()) {
      timer_.Pause();
      obstacle->Wait().IgnoreError();
      timer_.Resume();
    }
    Operation next;
    Role role;
    size_t index = 0;
    {
      const MutexLock lock(mutex_);
      // Another thread may be sending the one before.
      while (submitting_ > 0 && !contributions_.all_sent()) submitted_.Wait(mutex_);
      if (contributions_.all_sent() || gathering_ || incomplete_ || holds_back_ ||
          !result_.error.ok())
        return last;
      while ((obstacle = contributions_.Obstacle()) && obstacle->done()) {
        if (!obstacle->Wait().ok() || !group_.status().ok()) return last;
        contributions_.Finish();
      }
      if (obstacle.has_value() && !wait) return last;
      if (obstacle.has_value()) continue;
      index = contributions_.Send();
      std::tie(next, role) = std::tie(contributions_[index].operation, contributions_[index].role);
      next.timeout = next.timeout.value_or(timeout_);
      ++submitting_;
    }
    last = Launch(std::move(next), role, index);
  }
}

Work OpenStep::Launch(Operation operation, Role role, std::optional<size_t> contribution) {
  const bool blocking = operation.blocking;
  Work work = role.gradient && !read_only_ ? gradient_check_.Submit(group_, std::move(operation))
                                           : group_.Submit(std::move(operation));
  Promise::MarkVotedOn(work);
  // The caller of a blocking operation sees a refusal, and may have another way. Anybody else might
  // take the buffer for a result, so Commit has to say it.
  const bool refusal_seen = !contribution && blocking && work.done() && IsMisuse(work.Wait());
  const MutexLock lock(mutex_);
  if (!refusal_seen) works_.push_back(work);
  if (contribution.has_value()) contributions_.SetWork(*contribution, work);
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
    round = contributions_.Works();
    FailIfRefused(round);
  }
  absl::Status failure;
  for (const Work& work : round) failure.Update(work.Wait());
  failure.Update(group_.status());
  return failure;
}

bool OpenStep::keepable() const {
  const MutexLock lock(mutex_);
  const bool has_inputs = !contributions_.spoilt() &&
                          (on_loss_ == LossPolicy::kMakeUp || !contributions_.overwritten());
  return keepable_ && has_inputs && result_.error.ok();
}

bool OpenStep::partly_averaged() const {
  const MutexLock lock(mutex_);
  return contributions_.overwritten();
}

void OpenStep::Move(absl::Duration timeout) {
  const MutexLock lock(mutex_);
  timeout_ = timeout;
  works_.clear();
  gradient_check_.Reset();
  contributions_.Rewind();
  gathering_ = false;
  moved_ = true;
  holds_back_ = sharded_;
  incomplete_ = on_loss_ == LossPolicy::kMakeUp;
  // The abort that went with this error may have come before the group was configured.
  if (!result_.error.ok()) group_.Abort(std::string(result_.error.message()));
}

void OpenStep::Stay(const absl::Status& failure) {
  Contributions released;  // After the lock.
  const MutexLock lock(mutex_);
  Fail(failure, Choice::kFailed);
  if (incomplete_)
    Fail(Error(kAborted, "a member is lost, and its share was not made up"), Choice::kFailed);
  released = contributions_.Restart(0);
  keepable_ = gathering_ = moved_ = holds_back_ = incomplete_ = false;
}

bool OpenStep::incomplete() const {
  const MutexLock lock(mutex_);
  return incomplete_ && result_.error.ok();
}

absl::StatusOr<Survivors> OpenStep::Regroup(const std::vector<int64_t>& note,
                                            bool partly_averaged) {
  Regrouping own = {.note = note, .partly_averaged = partly_averaged};
  Contributions contributions;  // Nothing is sent meanwhile, so no other thread misses them.
  {
    const MutexLock lock(mutex_);
    own.has_samples = result_.evidence.samples > 0;
    own.timeout = timeout_;
    std::swap(contributions, contributions_);
  }
  absl::StatusOr<Survivors> survivors = stayline::Regroup(group_, own, contributions);
  const MutexLock lock(mutex_);
  std::swap(contributions, contributions_);
  return survivors;
}

void OpenStep::Resume(size_t finished) {
  Contributions released;  // After the lock.
  const MutexLock lock(mutex_);
  released = contributions_.Restart(finished);
  for (size_t i = 0; i < finished; ++i) {
    if (released[i].role.gradient) gradient_check_.Search(released[i].operation.output);
  }
  gathering_ = incomplete_ = holds_back_ = samples_final_ = false;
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
  if (has_pending_operation()) return true;
  const MutexLock lock(mutex_);
  return closing_ || gathering_;
}

bool OpenStep::has_pending_operation() const {
  const MutexLock lock(mutex_);
  return submitting_ > 0 || !std::ranges::all_of(works_, &Work::done);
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
  SendContributions();
  Result result = AwaitOperations();
  stream_waits_.reset();
  if (result.error.ok()) {
    result.error = AwaitOtherGroups();
    if (!result.error.ok()) result.evidence.choice = Choice::kFailed;
  }
  if (!result.error.ok()) return result;
  result.evidence.compute_us = static_cast<uint32_t>(std::min<int64_t>(
      absl::ToInt64Microseconds(absl::Ceil(timer_.Total(), absl::Microseconds(1))), UINT32_MAX));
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
