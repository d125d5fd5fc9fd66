// The GPU side of the NCCL backend's communicator, which gives it the operations. Thread-safe.

#ifndef STAYLINE_BACKENDS_NCCL_ENGINE_H_
#define STAYLINE_BACKENDS_NCCL_ENGINE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/nccl/launch_thread.h"
#include "backends/nccl/predecessors.h"
#include "backends/nccl/signals.h"

namespace stayline::nccl {

// One NCCL communicator and its stream. A launch thread makes the calls; the engine's own thread
// makes none, so it can always keep the deadlines and complete the Works.
//
// An aborted kernel goes on to its end and may hand its peers garbage, with no error on their side.
// So an operation counts as done only when every member has said that its own kernel ended first.
class Engine {
 public:
  // What the engines of one group share. All of it outlives them.
  struct Context {
    CommunicatorState& comm_state;
    Signals& signals;
    const Library& nccl;
    Predecessors& predecessors;
    std::shared_ptr<Sequencer> sequencer;
    Neighbors neighbors;  // Among all of its ranks.
    bool predicts = false;
  };

  // `members` are the group's ranks in NCCL's order. `tag` sets the engine apart from any other
  // that two of them share, and is negative for the one that has all ranks.
  Engine(const Context& context, Gpu& gpu, std::vector<Rank> members, int64_t tag);

  // Sets NCCL up now, before any Enqueue; otherwise the first operation does. All members must.
  absl::Status Connect(absl::Time deadline);

  // Every member does so in the same order. Returns false, and keeps nothing, if the group has
  // failed. Thread-safe, like the next.
  bool Enqueue(PendingOp op);
  // For each collective that was given to Enqueue, in order. Returns the same as that did.
  bool OnCompared(const absl::Status& result, std::span<const Descriptor> descriptors);

  // Returns when the communicator has failed and all Works are done. Call it before the destructor.
  void Join() { thread_.join(); }

 private:
  void Run();
  absl::Status AwaitOutcome(int64_t number, const AsyncTask& pending);
  absl::Status CheckGpusDiffer(absl::Time deadline);
  absl::Status ShareId(absl::Time deadline);
  // Waits until `condition` holds, which is called with the state's lock held, and then until all
  // peers have said that theirs does.
  absl::Status AwaitAll(absl::FunctionRef<bool(const LaunchState&)> condition, Topic::Kind topic,
                        absl::Time deadline, const std::string& otherwise);
  absl::Status Await(absl::FunctionRef<bool(const LaunchState&)> condition, absl::Time& deadline,
                     const std::string& otherwise);
  // The oldest operation's deadline, as it stands now.
  absl::Time Adjusted(absl::Time deadline) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex);
  absl::Status Blame(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex);
  void Close();
  absl::Status AwaitDrain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex);

  const Context context_;
  Gpu& gpu_;
  const std::vector<Rank> members_;
  std::vector<Rank> peers_;
  Neighbors neighbors_;
  const int64_t tag_;

  const std::shared_ptr<LaunchState> state_ = std::make_shared<LaunchState>();
  int64_t enqueued_ ABSL_GUARDED_BY(state_->mutex) = 0;
  int64_t compared_ ABSL_GUARDED_BY(state_->mutex) = 0;
  bool connected_ = false;  // Of the thread that calls Connect, and then the engine's.
  absl::Time last_end_;     // The engine thread's.

  const std::stop_callback<std::function<void()>> on_failure_;
  std::thread launch_thread_;
  std::thread thread_;
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_ENGINE_H_
