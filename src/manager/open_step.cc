#include "manager/open_step.h"

#include <utility>

#include "base/status.h"
#include "device/memory.h"
#include "device/reduce.h"
#include "group/promise.h"
#include "group/shape.h"

namespace stayline {

using protocol::Choice;

OpenStep::OpenStep(const StepInfo& info, ProcessGroup& group)
    : group_(group),
      rank_(info.rank),
      size_(static_cast<int>(info.members.size())),
      contributes_(info.contributes),
      result_{.samples = info.contributes ? 1 : 0} {}

void OpenStep::ReportSamples(int64_t samples) {
  constexpr int64_t kMaxSamples = int64_t{1} << 48;
  absl::Status mistake;
  {
    const MutexLock lock(mutex_);
    const int64_t counted = contributes_ ? samples : 0;
    if (samples < 0 || samples > kMaxSamples) {
      mistake = Error(kBadArgument, "ReportSamples was given ", samples);
    } else if (samples_final_ && counted != result_.samples) {
      mistake = Error(kBadArgument, "ReportSamples must come before the step's first reduction");
    } else {
      result_.samples = counted;
    }
  }
  if (!mistake.ok()) Fail(mistake, Choice::kVeto);
}

Work OpenStep::Submit(Operation operation, Average average) {
  if (const absl::Status mistake = Validate(operation, rank_, size_); !mistake.ok()) {
    Fail(mistake, Choice::kVeto);
    return Work(mistake);
  }
  const MutexLock submitting(submit_mutex_);
  const bool reduces = operation.kind == OpKind::kAllReduce;
  int64_t samples = 0;
  {
    const MutexLock lock(mutex_);
    if (!accepting_) return Work(Error(kBadArgument, Name(operation.kind), " came after Commit"));
    if (!result_.error.ok()) return Work(result_.error);
    samples_final_ |= reduces;
    samples = result_.samples;
  }
  if (reduces && samples == 0) {
    FillIdentity(operation.outputs[0], operation.reduce_op);
    operation.inputs = operation.outputs;
  }
  if (reduces && operation.reduce_op == ReduceOp::kAvg) {
    operation.reduce_op = ReduceOp::kSum;
    average = Average::kOverContributors;
  }
  if (average != Average::kNone && !census_.has_value()) census_ = TakeCensus(samples);

  Work work = average == Average::kNone ? group_.Submit(std::move(operation))
                                        : SubmitAverage(std::move(operation), average);
  const MutexLock lock(mutex_);
  works_.push_back(work);
  return work;
}

OpenStep::Census OpenStep::TakeCensus(int64_t own_samples) {
  auto samples = std::make_shared<std::vector<int64_t>>(size_);
  (*samples)[rank_] = own_samples;
  const Buffer all = Buffer::Of(*samples);
  Operation gather = Operation::AllGather(all.Slice(rank_, 1), all);
  gather.keep_alive = samples;
  return {samples, group_.Submit(std::move(gather))};
}

Work OpenStep::SubmitAverage(Operation sum, Average average) {
  auto divide = [census = *census_, average, output = sum.outputs[0],
                 keep_alive = sum.keep_alive](const absl::Status& summed) {
    RETURN_IF_ERROR(summed);
    RETURN_IF_ERROR(census.gathered.Wait());  // It went first, so it is done.
    int64_t divisor = 0;
    for (const int64_t samples : *census.samples) {
      divisor += average == Average::kOverSamples ? samples : static_cast<int64_t>(samples > 0);
    }
    if (divisor > 0) Divide(output, divisor);
    return absl::OkStatus();
  };
  return Then(group_.Submit(std::move(sum)), std::move(divide));
}

bool OpenStep::Veto(const absl::Status& error) {
  return Fail(Error(kAborted, "vetoed: ", error.ok() ? "no reason given" : error.message()),
              Choice::kVeto);
}

absl::Status OpenStep::status() const {
  const MutexLock lock(mutex_);
  return result_.error.ok() ? group_.status() : result_.error;
}

bool OpenStep::touched() const {
  const MutexLock lock(mutex_);
  return !works_.empty() || !result_.error.ok();
}

OpenStep::Result OpenStep::Close() {
  std::vector<Work> works;
  {
    const MutexLock submitting(submit_mutex_);
    const MutexLock lock(mutex_);
    works = works_;
    accepting_ = false;
  }
  for (const Work& work : works) {
    if (const absl::Status result = work.Wait(); !result.ok()) Fail(result, Choice::kFailed);
  }
  // A group that swallows errors shows them only here.
  if (const absl::Status error = group_.status(); !error.ok()) Fail(error, Choice::kFailed);
  const MutexLock lock(mutex_);
  closed_ = true;
  return result_;
}

bool OpenStep::Fail(const absl::Status& error, Choice choice) {
  // Under the lock, so that a late veto cannot abort the group of a later step.
  const MutexLock lock(mutex_);
  if (closed_ || !result_.error.ok()) return !closed_;
  result_.error = error;
  result_.choice = choice;
  group_.Abort(std::string(error.message()));
  return true;
}

}  // namespace stayline
