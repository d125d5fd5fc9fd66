#include "manager/open_step.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "group/promise.h"
#include "group/shape.h"

namespace stayline {

using protocol::Choice;

OpenStep::OpenStep(const StepInfo& info, ProcessGroup& group, absl::Duration timeout)
    : group_(group),
      contributes_(info.contributes),
      timeout_(timeout),
      result_{.samples = info.contributes ? 1 : 0} {}

void OpenStep::ReportSamples(int64_t samples) {
  const MutexLock lock(mutex_);
  const int64_t counted = contributes_ ? samples : 0;
  if (samples < 0 || samples > kMaxWeight) {
    Fail(Error(kBadArgument, "ReportSamples was given ", samples), Choice::kVeto);
  } else if (samples_final_ && counted != result_.samples) {
    Fail(Error(kBadArgument, "ReportSamples must come before the step's first reduction"),
         Choice::kVeto);
  } else {
    result_.samples = counted;
  }
}

Work OpenStep::Submit(Operation operation, bool weigh_by_samples) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return Work(Error(kBadArgument, Name(operation.kind), " came after Commit"));
    if (!result_.error.ok()) return Work(result_.error);
    Weigh(operation, weigh_by_samples);
    ++submitting_;
  }
  if (!operation.timeout.has_value()) operation.timeout = timeout_;
  const bool blocking = operation.blocking;
  Work work = group_.Submit(std::move(operation));
  // The caller of a blocking operation sees a refusal, and may have another way. Anybody else might
  // take the buffer for a result, so Commit has to say it.
  const bool refusal_seen = blocking && work.done() && IsMisuse(work.Wait());
  const MutexLock lock(mutex_);
  if (!refusal_seen) works_.push_back(work);
  if (--submitting_ == 0) submitted_.NotifyAll();
  return work;
}

void OpenStep::Weigh(Operation& operation, bool by_samples) {
  for (Operation& member : operation.batch) Weigh(member, by_samples);
  if (!IsReduction(operation.kind)) return;
  samples_final_ = true;
  if (by_samples || result_.samples == 0) operation.weight = result_.samples;
}

bool OpenStep::Veto(const absl::Status& error) {
  const MutexLock lock(mutex_);
  Fail(Error(kAborted, "vetoed: ", error.ok() ? "no reason given" : error.message()),
       Choice::kVeto);
  return !closed_;
}

absl::Status OpenStep::status() const {
  const MutexLock lock(mutex_);
  return result_.error.ok() ? group_.status() : result_.error;
}

bool OpenStep::touched() const {
  const MutexLock lock(mutex_);
  return !works_.empty() || !result_.error.ok();
}

bool OpenStep::waiting() const {
  const MutexLock lock(mutex_);
  return closing_ || submitting_ > 0 || !std::ranges::all_of(works_, &Work::done);
}

OpenStep::Result OpenStep::Close() {
  // Callbacks and other threads may add operations meanwhile, and those belong to the step too.
  for (;;) {
    std::vector<Work> works;
    {
      const MutexLock lock(mutex_);
      closing_ = true;
      while (submitting_ > 0) submitted_.Wait(mutex_);
      works.swap(works_);
      // Peers may be waiting for an operation that was refused here, so do not wait for them first.
      for (const Work& work : works) {
        if (work.done() && IsMisuse(work.Wait())) Fail(work.Wait(), Choice::kVeto);
      }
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

void OpenStep::Fail(const absl::Status& error, Choice choice) {
  if (error.ok() || closed_ || !result_.error.ok()) return;
  result_.error = error;
  result_.choice = choice;
  group_.Abort(std::string(error.message()));
}

}  // namespace stayline
