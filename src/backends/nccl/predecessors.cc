#include "backends/nccl/predecessors.h"

#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "base/subscription.h"
#include "device/hang.h"

namespace stayline::nccl {
namespace {

constexpr int kMostNetworkErrors = 3;
constexpr int64_t kSuccessesToForget = 1000;

bool AwaitEnd(LaunchState& state, absl::Time deadline) {
  const MutexLock lock(state.mutex);
  while (!state.ended && state.changed.Wait(state.mutex, deadline)) {
  }
  return state.ended;
}

}  // namespace

void Predecessors::Adopt(std::thread thread, std::shared_ptr<LaunchState> state,
                         const std::string& group) {
  const MutexLock lock(mutex_);
  if ((*running_)++ == 0) joiners_.clear();
  joiners_.emplace_back(
      [this, thread = std::move(thread), state = std::move(state), group]() mutable {
        if (AwaitEnd(*state, SteadyNow() + abort_timeout_)) {
          thread.join();
        } else {
          Abandon(std::move(thread), AbortHangs(), group);
        }
        --*running_;
      });
}

void Predecessors::Abandon(std::thread thread, const absl::Status& report,
                           const std::string& group) {
  thread.detach();
  LogWarning(group, ": ", report.message());
  Subscription<GpuHang>::Announce({report});
}

absl::Status Predecessors::AbortHangs() const {
  return Error(kGpuFailed, "NCCL's abort has not ended after ",
               absl::FormatDuration(abort_timeout_),
               " and is abandoned; a ProcessGroupBaby would survive that");
}

absl::Status Predecessors::OnNetworkError(const absl::Status& error) {
  const MutexLock lock(mutex_);
  successes_ = 0;
  if (++network_errors_ < kMostNetworkErrors) return error;
  return Error(
      kGpuFailed, error.message(), "; NCCL's network has failed ", network_errors_,
      " times though no peer was lost, so look at NCCL_SOCKET_IFNAME, NCCL_IB_HCA and this ",
      "machine's adapters");
}

void Predecessors::OnSuccess() {
  const MutexLock lock(mutex_);
  if (++successes_ == kSuccessesToForget) network_errors_ = 0;
}

}  // namespace stayline::nccl
