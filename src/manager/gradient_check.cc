#include "manager/gradient_check.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "device/finite.h"
#include "device/memory.h"
#include "device/reduce.h"
#include "group/promise.h"

namespace stayline {

using protocol::GradientState;

Work GradientCheck::Submit(ProcessGroup& group, Operation all_reduce) {
  const Buffer input = all_reduce.input;
  const Buffer output = all_reduce.output;
  if (!IsFloat(output.dtype) || !CheckBuffer(input).ok() || !CheckBuffer(output).ok()) {
    return group.Submit(std::move(all_reduce));
  }
  if (inputs_ && all_reduce.weight > 0) {
    // If the GPU has failed, the operation will say so.
    const bool finite =
        OnGpu(input) ? AreFiniteOnGpu({&input, 1}, timeout_).value_or(true) : IsFinite(input);
    if (!finite) Report(GradientState::kOwnNotFinite);
  }
  const size_t members = std::max(group.size(), 1);
  const size_t length = (output.count + members - 1) / members;
  const size_t begin = std::min(length * group.rank(), output.count);
  const Buffer part = output.Slice(begin, std::min(length, output.count - begin));
  Work work = group.Submit(std::move(all_reduce));
  if (OnGpu(part)) {
    const MutexLock lock(mutex_);
    on_gpu_.push_back(part);
    return work;
  }
  const Promise searched;
  work.OnDone([this, part, searched](const absl::Status& result) {
    if (result.ok() && !IsFinite(part)) Report(GradientState::kNotFinite);
    searched.Complete(result);
  });
  return searched.work();
}

void GradientCheck::Search(const Buffer& average) {
  if (!IsFloat(average.dtype)) return;
  if (OnGpu(average)) {
    const MutexLock lock(mutex_);
    on_gpu_.push_back(average);
  } else if (!IsFinite(average)) {
    Report(GradientState::kNotFinite);
  }
}

void GradientCheck::Report(GradientState state) {
  const MutexLock lock(mutex_);
  state_ = std::max(state_, state);
}

void GradientCheck::Reset() {
  const MutexLock lock(mutex_);
  state_ = GradientState::kFinite;
  on_gpu_.clear();
}

absl::StatusOr<GradientState> GradientCheck::Finish() {
  std::vector<Buffer> on_gpu;
  GradientState state = GradientState::kFinite;
  {
    const MutexLock lock(mutex_);
    on_gpu.swap(on_gpu_);
    state = state_;
  }
  ASSIGN_OR_RETURN(const bool finite, AreFiniteOnGpu(on_gpu, timeout_));
  return finite ? state : std::max(state, GradientState::kNotFinite);
}

}  // namespace stayline
