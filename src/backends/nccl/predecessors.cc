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

bool AwaitEnd(LaunchState& state, absl::Duration timeout, const std::stop_token& stop) {
  const absl::Time deadline = SteadyNow() + timeout;
  const std::stop_callback wake(stop, [&state] {
    const MutexLock lock(state.mutex);
    state.changed.NotifyAll();
  });
  const MutexLock lock(state.mutex);
  while (!state.ended && !stop.stop_requested() && state.changed.Wait(state.mutex, deadline)) {
  }
  return state.ended;
}

}  // namespace

void Predecessors::Adopt(std::thread thread, std::shared_ptr<LaunchState> state,
                         const std::string& group, absl::Duration patience) {
  const MutexLock lock(mutex_);
  joiners_.remove_if([](const Joiner& joiner) { return joiner.done.load(); });
  ++*running_;
  Joiner& joiner = joiners_.emplace_back();
  joiner.thread = std::jthread([this, &joiner, thread = std::move(thread), state = std::move(state),
                                group, patience](const std::stop_token& stop) mutable {
    const absl::Time start = SteadyNow();
    AwaitEnd(*state, abort_timeout_, {});
    --*running_;
    if (AwaitEnd(*state, patience, stop)) {
      thread.join();
    } else {
      Abandon(std::move(thread),
              AbortHangs(absl::Trunc(SteadyNow() - start, absl::Milliseconds(10))), group);
    }
    joiner.done = true;
  });
}

void Predecessors::Abandon(std::thread thread, const absl::Status& report,
                           const std::string& group) {
  thread.detach();
  LogWarning(group, ": ", report.message());
  Subscription<GpuHang>::Announce({report});
}

absl::Status Predecessors::AbortHangs(absl::Duration waited) {
  return Error(kGpuFailed, "NCCL's abort has not ended after ", absl::FormatDuration(waited),
               " and is abandoned; a ProcessGroupBaby would survive that");
}

absl::Status Predecessors::OnNetworkError(const absl::Status& error, bool in_set_up) {
  const MutexLock lock(mutex_);
  if (in_set_up && has_succeeded_) return error;
  successes_ = 0;
  if (++network_errors_ < kMostNetworkErrors) return error;
  return Error(
      kGpuFailed, error.message(), "; NCCL's network has failed ", network_errors_,
      " times though no peer was lost, so look at NCCL_SOCKET_IFNAME, NCCL_IB_HCA and this ",
      "machine's adapters");
}

void Predecessors::OnSuccess() {
  const MutexLock lock(mutex_);
  has_succeeded_ = true;
  if (++successes_ == kSuccessesToForget) network_errors_ = 0;
}

}  // namespace stayline::nccl
