#ifndef STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
#define STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <thread>

#include "backends/host/mesh.h"
#include "base/mutex.h"
#include "group/backend.h"
#include "group/promise.h"

namespace stayline::host {

// Runs operations on a Mesh, one after another: on its own thread, or on the caller's if that is
// going to wait anyway and nothing is ahead of it.
class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(Roster roster, Connections connections, absl::Duration timeout);
  ~HostCommunicator() override;

  Work Submit(Operation operation) override;
  void Abort(const std::string& reason) override;
  absl::Status status() const override;
  Rank rank() const override { return mesh_.roster().rank(); }
  int size() const override { return mesh_.roster().size(); }

 private:
  struct Queued {
    Operation operation;
    Promise promise;
  };

  void RunQueue();
  // Waits for the next operation and takes the mesh for it. Empty when it is time to stop.
  std::optional<Queued> TakeNext();

  // Runs `operation` and gives the mesh back, which the caller has taken.
  absl::Status RunAndYield(const Operation& operation);
  absl::Status Run(const Operation& operation);

  // Keeps the first error, closes the mesh, and returns the error that was kept.
  absl::Status Fail(const absl::Status& error);

  const absl::Duration timeout_;

  // These two belong to the thread that set `busy_`.
  Mesh mesh_;
  uint64_t sequence_ = 0;

  mutable Mutex mutex_;
  CondVar wake_;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
