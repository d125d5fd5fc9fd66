// The host backend's Communicator, which the NCCL backend also uses to compare descriptors. Thread-
// safe.

#ifndef STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
#define STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"

#include "backends/host/connector.h"
#include "backends/host/context.h"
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
  // Returns when all ranks have joined. Uses the first two lanes; without the second, sends and
  // receives are kUnsupported. Without `gpu_delegate`, which outlives it, GPU buffers pass through
  // pinned memory.
  static absl::StatusOr<std::unique_ptr<HostCommunicator>> Open(
      Connections connections, GpuDelegate* gpu_delegate = nullptr);

  HostCommunicator(Connections& connections, GpuDelegate* gpu_delegate);
  ~HostCommunicator() override;

  // The connections that every collective uses, by peer.
  using Sockets = std::map<Rank, std::shared_ptr<const net::Socket>>;
  const Sockets& neighbors() const { return neighbors_; }

  Work Start(Task&& task) override;

 private:
  bool ForNccl(const Task& task) const { return task.gpu != nullptr && gpu_delegate_ != nullptr; }

  absl::Status AwaitAllRanks(const Configuration& configuration);
  Work StartTransfer(Task&& task);

  void RunQueue();
  // Waits, and takes the mesh: for the `next` collective, or with none to listen. Returns false
  // when it is time to stop.
  bool TakeMesh(std::shared_ptr<AsyncTask>& next);
  // For the thread that has taken the mesh.
  void RunAndYield(const std::shared_ptr<AsyncTask>& pending);
  void ListenAndYield();
  absl::Status Run(const Task& task, CommunicatorState::Entry& entry);
  void Yield();

  void OnFailure();

  GpuDelegate* const gpu_delegate_;
  PinnedStagers stagers_;
  Sockets neighbors_;

  // These two belong to the thread that set `busy_`, which at first is the one in Open.
  Context context_;
  int64_t sequence_ = 0;

  Mutex mutex_;
  CondVar wake_;
  std::deque<std::shared_ptr<AsyncTask>> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = true;
  bool listening_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t yields_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;  // The mesh, as soon as nobody has it.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  const std::unique_ptr<P2pEngine> p2p_;
  const std::stop_callback<std::function<void()>> on_failure_;
  std::thread thread_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
