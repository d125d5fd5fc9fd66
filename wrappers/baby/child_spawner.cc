#include "wrappers/baby/child_spawner.h"

#include <utility>

#include "base/status.h"

namespace stayline::baby {

ChildSpawner::ChildSpawner(std::function<Spawned()> spawn, absl::Duration patience)
    : spawn_(std::move(spawn)), patience_(patience), thread_([this] { Serve(); }) {}

ChildSpawner::~ChildSpawner() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
  if (spare_.has_value() && spare_->ok()) Reap(**std::move(spare_), patience_);
}

void ChildSpawner::PrepareSpare() {
  const MutexLock lock(mutex_);
  wanted_ = !spare_.has_value();
  changed_.NotifyAll();
}

absl::Status ChildSpawner::AwaitSpare(absl::Time deadline, const std::stop_token& stop) {
  PrepareSpare();
  const std::stop_callback on_stop(stop, [this] {
    const MutexLock lock(mutex_);
    changed_.NotifyAll();
  });
  const MutexLock lock(mutex_);
  while (!spare_.has_value()) {
    if (stop.stop_requested()) return Error(kAborted, "aborted: cancelled");
    if (!changed_.Wait(mutex_, deadline)) {
      return Error(kDeadline, "timed out: the group's helper program has not started");
    }
  }
  return spare_->status();
}

ChildSpawner::Spawned ChildSpawner::Take(absl::Time deadline, const std::stop_token& stop) {
  const auto take = [&]() -> Spawned {
    absl::Status there = AwaitSpare(deadline, stop);
    const MutexLock lock(mutex_);
    if (!spare_.has_value()) return there;
    return *std::exchange(spare_, std::nullopt);
  };
  Spawned child = take();
  if (child.ok() && !(*child)->AwaitExit(absl::InfinitePast())) return child;
  return take();
}

void ChildSpawner::Serve() {
  for (;;) {
    {
      const MutexLock lock(mutex_);
      while (!wanted_ && !stopping_) changed_.Wait(mutex_);
      if (stopping_) return;
    }
    Spawned child = spawn_();
    const MutexLock lock(mutex_);
    spare_ = std::move(child);
    wanted_ = false;
    changed_.NotifyAll();
  }
}

}  // namespace stayline::baby
