// Keeps a child ready, so that a Baby group's Configure need not wait for one to start.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_SPAWNER_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_SPAWNER_H_

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "wrappers/baby/child_process.h"

namespace stayline::baby {

// Spawns a group's children, on a thread that lasts as long as the group. The kernel kills a child
// when the thread that spawned it ends: even a frozen child, and however the process dies.
//
// For one thread at a time. It outlives the children that are taken from it.
class ChildSpawner {
 public:
  using Spawned = absl::StatusOr<std::unique_ptr<ChildProcess>>;

  // `patience` is for Reap.
  ChildSpawner(std::function<Spawned()> spawn, absl::Duration patience);
  ~ChildSpawner();

  // Has a spare started in the background, unless there is one.
  void PrepareSpare();
  // Waits for that, and says whether it could be started.
  absl::Status AwaitSpare(absl::Time deadline, const std::stop_token& stop);

  // The spare, or a new child if there is none or it has died.
  Spawned Take(absl::Time deadline, const std::stop_token& stop);

 private:
  void Serve();

  const std::function<Spawned()> spawn_;
  const absl::Duration patience_;

  Mutex mutex_;
  CondVar changed_;
  std::optional<Spawned> spare_ ABSL_GUARDED_BY(mutex_);
  bool wanted_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_SPAWNER_H_
