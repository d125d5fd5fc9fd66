// The host backend's Communicator, which the NCCL backend also uses to compare descriptors. Thread-
// safe.

#ifndef STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
#define STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"

#include "backends/host/connector.h"
#include "backends/host/mesh.h"
#include "backends/host/p2p_engine.h"
#include "backends/host/pinned_stagers.h"
#include "base/mutex.h"
#include "group/communicator.h"

namespace stayline::host {

// Takes over the tasks on GPU buffers, of which a HostCommunicator then only compares descriptors.
// None of the calls may wait.
class GpuDelegate {
 public:
  // For each collective, in order and with a lock held. Its entry is not begun until OnCompared.
  virtual void OnQueued(const std::shared_ptr<AsyncTask>& pending) = 0;
  // For each in the same order, with all ranks' descriptors if they match. If this returns false,
  // the group has failed and the task is left to the caller.
  virtual bool OnCompared(const absl::Status& result, std::span<const Descriptor> descriptors) = 0;
  // For a receive that has met its send, and a send of which the receiver has been told.
  virtual void OnMatched(const std::shared_ptr<AsyncTask>& pending) = 0;

 protected:
  ~GpuDelegate() = default;
};

// Runs collectives on a Mesh, one after another: on its own thread, or on the caller's if that is
// going to wait anyway and nothing is ahead of it. Sends and receives go to a P2pEngine.
class HostCommunicator final : public Communicator {
 public:
  // Uses the first two lanes. Without the second, sends and receives are kUnsupported. Without
  // `gpu_delegate`, which outlives it, GPU buffers pass through pinned memory.
  static absl::StatusOr<std::unique_ptr<Communicator>> Open(Connections connections,
                                                            GpuDelegate* gpu_delegate = nullptr);

  HostCommunicator(std::shared_ptr<CommunicatorState> comm_state, Channels collectives,
                   std::unique_ptr<P2pEngine> p2p, GpuDelegate* gpu_delegate);
  ~HostCommunicator() override;

  Work Start(Task&& task) override;

 private:
  bool ForNccl(const Task& task) const { return task.gpu != nullptr && gpu_delegate_ != nullptr; }

  Work StartTransfer(Task&& task);

  void RunQueue();
  // Waits for the next collective and takes the mesh for it. Null when it is time to stop.
  std::shared_ptr<AsyncTask> TakeNext();
  // For the thread that has taken the mesh.
  void RunAndYield(const std::shared_ptr<AsyncTask>& pending);
  absl::Status Run(const Task& task, CommunicatorState::Entry& entry);
  void Yield();

  GpuDelegate* const gpu_delegate_;
  PinnedStagers stagers_;

  // These two belong to the thread that set `busy_`.
  Mesh mesh_;
  int64_t sequence_ = 0;
  const std::stop_callback<std::function<void()>> on_failure_;

  Mutex mutex_;
  CondVar wake_;
  std::deque<std::shared_ptr<AsyncTask>> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  const std::unique_ptr<P2pEngine> p2p_;
  std::thread thread_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
