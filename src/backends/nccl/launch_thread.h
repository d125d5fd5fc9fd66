// The one thread that calls an NCCL communicator. Any of those calls may block for ever, so the
// thread refers to nothing but the LaunchState that it shares with its Engine, and can be left
// behind.

#ifndef STAYLINE_BACKENDS_NCCL_LAUNCH_THREAD_H_
#define STAYLINE_BACKENDS_NCCL_LAUNCH_THREAD_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/nccl/launch_order.h"
#include "backends/nccl/library.h"
#include "backends/nccl/sequencer.h"
#include "base/mutex.h"
#include "device/gpu.h"
#include "group/communicator.h"

namespace stayline::nccl {

// An operation from its submission to its end.
struct PendingOp {
  std::shared_ptr<AsyncTask> pending;
  // The task's entry is begun, and the peers have been heard or the group has failed.
  std::optional<absl::Status> compared = {};

  // Of a collective.
  std::vector<Descriptor> descriptors = {};  // All ranks', once they have matched.
  std::shared_ptr<LaunchTurn> turn = {};     // Null in a group of one.
  bool may_go_early = false;
  // Its timeout counts from here at the earliest, for until then it was behind another group's.
  absl::Time excused_until = absl::InfinitePast();

  std::optional<Place> place = {};  // Of a message.
  // From its launch on, this has the keep-alive of an operation that is `stream_ordered`.
  std::shared_ptr<std::atomic<std::shared_ptr<void>>> held = {};
};

struct LaunchState {
  // After a failure the thread aborts NCCL, and its stream goes through these.
  enum class Drain : uint8_t {
    kKernels,  // Or it is not known.
    kInputs,   // The next kernel waits for the program's own work.
    kDone,     // Nothing touches any operation's buffers any more.
  };

  Mutex mutex;
  CondVar changed;

  // From the Engine. Operations are launched by their numbers, from 0 on.
  std::optional<UniqueId> id ABSL_GUARDED_BY(mutex);
  std::map<int64_t, PendingOp> ops ABSL_GUARDED_BY(mutex);
  bool stop ABSL_GUARDED_BY(mutex) = false;

  // From the thread.
  bool connected ABSL_GUARDED_BY(mutex) = false;
  // So many operations ended on the GPU before any error or abort here. It is done with their
  // tasks.
  int64_t completed ABSL_GUARDED_BY(mutex) = 0;
  absl::Status error ABSL_GUARDED_BY(mutex);
  Drain drain ABSL_GUARDED_BY(mutex) = Drain::kKernels;
  absl::Time drain_since ABSL_GUARDED_BY(mutex);
  bool ended ABSL_GUARDED_BY(mutex) = false;
};

struct LaunchOptions {
  const Library& nccl;
  Gpu& gpu;
  int rank;
  int size;
  bool predicts;  // The same on all ranks.
  std::shared_ptr<Sequencer> sequencer;
  // Of the group's earlier communicators. An abort frees memory, which waits for all kernels on the
  // device and may block launches meanwhile, so nothing is launched while there is one.
  std::shared_ptr<const std::atomic<int>> aborts_running;
};

// Joins the communicator once there is an id, and launches until an error. At `stop` it aborts,
// frees all that it has, and returns.
void RunLaunchThread(const std::shared_ptr<LaunchState>& state, const LaunchOptions& options);

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_LAUNCH_THREAD_H_
