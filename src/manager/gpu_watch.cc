#include "manager/gpu_watch.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/status.h"

namespace stayline {
namespace {

constexpr absl::Duration kReviewEvery = absl::Milliseconds(100);
// A stream that waited for a collective until the timeout goes on only once that is aborted.
constexpr absl::Duration kTimeToAbort = absl::Seconds(10);

void SuspectDefaultStreams() {
  for (Gpu* gpu : Gpu::Opened()) {
    Readiness all_so_far;
    all_so_far.Add(*gpu, {}).IgnoreError();
    all_so_far.Abandon();
  }
}

}  // namespace

GpuWatch::GpuWatch(absl::Duration timeout, std::function<void(const absl::Status&)> on_hang)
    : timeout_(timeout), on_hang_(std::move(on_hang)) {
  subscription_.emplace([this](const GpuHang& hang) {
    const absl::Time since = hang.unless.has_value() ? hang.unless->since() : absl::InfinitePast();
    const MutexLock lock(mutex_);
    heard_.push_back(
        {hang, std::max(since + timeout_, SteadyNow() + std::min(timeout_, kTimeToAbort))});
    Wake();
  });
}

GpuWatch::~GpuWatch() {
  subscription_.reset();
  const MutexLock lock(mutex_);
  stopping_ = true;
  changed_.NotifyAll();
}

void GpuWatch::Probe() {
  if (Gpu::Opened().empty()) return;
  const MutexLock lock(mutex_);
  probe_ = true;
  Wake();
}

void GpuWatch::Wake() {
  changed_.NotifyAll();
  if (!thread_.joinable()) thread_ = std::jthread([this] { Run(); });
}

void GpuWatch::Run() {
  for (std::vector<PendingCheck> checks;;) {
    bool probe = false;
    {
      const MutexLock lock(mutex_);
      const absl::Time until = checks.empty() ? absl::InfiniteFuture() : SteadyNow() + kReviewEvery;
      while (heard_.empty() && !probe_ && !stopping_ && changed_.Wait(mutex_, until)) {
      }
      if (stopping_) return;
      for (PendingCheck& one : std::exchange(heard_, {})) checks.push_back(std::move(one));
      probe = std::exchange(probe_, false);
    }
    if (probe) SuspectDefaultStreams();
    if (const absl::Status hang = Review(checks); !hang.ok()) return on_hang_(hang);
  }
}

absl::Status GpuWatch::Review(std::vector<PendingCheck>& checks) {
  for (auto one = checks.begin(); one != checks.end();) {
    const auto& [error, unless] = one->hang;
    if (!unless.has_value()) return error;
    ASSIGN_OR_RETURN(const bool reached, unless->Reached());
    if (!reached && SteadyNow() >= one->deadline) return error;
    one = reached ? checks.erase(one) : one + 1;
  }
  return absl::OkStatus();
}

}  // namespace stayline
