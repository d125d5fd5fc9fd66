#include "manager/gpu_watch.h"

#include <utility>

#include "base/clock.h"
#include "base/status.h"

namespace stayline {
namespace {

constexpr absl::Duration kReviewEvery = absl::Milliseconds(100);
// A stream that waited for a collective until the timeout goes on only once that is aborted.
constexpr absl::Duration kTimeToAbort = absl::Seconds(10);

}  // namespace

GpuWatch::GpuWatch(absl::Duration timeout, std::function<void(const absl::Status&)> on_hang)
    : timeout_(timeout + std::min(timeout, kTimeToAbort)), on_hang_(std::move(on_hang)) {
  subscription_.emplace([this](const GpuHang& hang) {
    const MutexLock lock(mutex_);
    heard_.push_back(hang);
    changed_.NotifyAll();
    if (!thread_.joinable()) thread_ = std::jthread([this] { Run(); });
  });
}

GpuWatch::~GpuWatch() {
  subscription_.reset();
  const MutexLock lock(mutex_);
  stopping_ = true;
  changed_.NotifyAll();
}

void GpuWatch::Run() {
  for (std::vector<GpuHang> suspicions;;) {
    {
      const MutexLock lock(mutex_);
      const absl::Time until =
          suspicions.empty() ? absl::InfiniteFuture() : SteadyNow() + kReviewEvery;
      while (heard_.empty() && !stopping_ && changed_.Wait(mutex_, until)) {
      }
      if (stopping_) return;
      for (GpuHang& hang : std::exchange(heard_, {})) suspicions.push_back(std::move(hang));
    }
    if (const absl::Status hang = Review(suspicions); !hang.ok()) return on_hang_(hang);
  }
}

absl::Status GpuWatch::Review(std::vector<GpuHang>& suspicions) const {
  for (auto hang = suspicions.begin(); hang != suspicions.end();) {
    const std::optional<Readiness>& unless = hang->unless;
    if (!unless.has_value()) return hang->error;
    ASSIGN_OR_RETURN(const bool reached, unless->Reached());
    if (!reached && SteadyNow() >= unless->since() + timeout_) return hang->error;
    hang = reached ? suspicions.erase(hang) : hang + 1;
  }
  return absl::OkStatus();
}

}  // namespace stayline
