// Drives a replica's machine from one shard. It takes each call of the program's to the machine, on
// shard 0, and has the Executor carry out the actions until one ends the call. It also passes on
// what other threads have to say: the lighthouse's link, the other shards, and the watch on the
// GPU.

#ifndef STAYLINE_MANAGER_SHARD_DRIVER_H_
#define STAYLINE_MANAGER_SHARD_DRIVER_H_

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

#include "manager/executor.h"
#include "manager/gpu_watch.h"
#include "manager/machine_driver.h"
#include "manager/program_activity.h"
#include "manager/watchdog.h"
#include "shards/shard_group.h"
#include "stayline/manager.h"

namespace stayline {

class ShardDriver final : shards::ShardGroup::Observer, MachineDriver::Observer {
 public:
  // `options` are resolved. Only shard 0 has a link.
  ShardDriver(const ManagerOptions& options, Executor::Resources resources, ProgramState& program,
              const ProgramActivity& activity, shards::Connections siblings,
              std::unique_ptr<client::Link> link);
  ~ShardDriver() override;

  // All shards make the same calls in the same order, each on one thread at a time. `on_begun` is
  // called once all have made this one. When the replica is out of the job, that is the answer.
  protocol::action::Return Call(protocol::Report call, absl::FunctionRef<void()> on_begun = [] {});
  // For that thread, between calls.
  Executor& executor() { return executor_; }

  // For any thread.
  void Post(const protocol::Request& request);
  shards::ShardGroup& shards() { return shards_; }

 private:
  absl::StatusOr<protocol::action::Return> Lead(protocol::Report call,
                                                absl::FunctionRef<void()> on_begun);
  absl::StatusOr<protocol::action::Return> Follow(const protocol::Report& call,
                                                  absl::FunctionRef<void()> on_begun);

  void OnRequest(const protocol::Request& request) override { Post(request); }
  void OnShardProgress() override;
  void OnInterruption(QuorumId quorum, const absl::Status& reason) override;
  void OnLoss(const absl::Status& loss) override;
  void OnKill() override;
  void OnOverdue(const std::string& reason) override;
  void OnLeftBehind() override;
  bool ProgramWaits() override { return activity_.waits(); }
  bool ReplicaWaits() override { return ProgramWaits() && shards_.siblings_wait(); }
  void OnRevoked(QuorumId quorum, const absl::Status& reason) override;
  void OnProgressElsewhere() override { shards_.HearProgress(); }
  void OnGpuHang(const absl::Status& error);

  const std::string name_;
  const ProgramActivity& activity_;
  shards::ShardGroup shards_;
  std::optional<MachineDriver> machine_;  // On shard 0.
  Watchdog watchdog_;
  std::optional<GpuWatch> gpu_watch_;
  std::optional<std::stop_callback<std::function<void()>>> on_cancel_;

  // The calling thread's.
  Executor executor_;
  std::optional<protocol::action::Return> last_answer_;  // Once the replica is out of the job.
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_SHARD_DRIVER_H_
