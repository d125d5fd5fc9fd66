// The body of stayline-baby: the far end of a BabyCommunicator.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_CHILD_WORKER_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_CHILD_WORKER_H_

#include <cstdint>
#include <functional>
#include <latch>
#include <memory>
#include <optional>
#include <stop_token>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/mutex.h"
#include "group/communicator.h"
#include "wrappers/baby/child/mappings.h"
#include "wrappers/baby/child_channel.h"
#include "wrappers/backends.h"

namespace stayline::baby {

// Carries out the parent's commands. It never cleans up or recovers: it reports its first error,
// and is killed.
class ChildWorker {
 public:
  ChildWorker(ChildChannel channel, Fd arena);

  // Serves one ring, for ever. Each has a thread.
  [[noreturn]] void Serve(RingId ring);

  // Thread-safe.
  void Send(const wire::baby::Reply& reply);

 private:
  absl::Status Execute(const wire::baby::Command& command);
  absl::Status Prepare(const wire::baby::Prepare& prepare);
  absl::Status Configure(const wire::baby::Configure& configure);
  absl::StatusOr<Task> TaskOf(uint64_t id, const wire::baby::Run& run);
  void Report(uint64_t id, const absl::Status& result);

  const ChildChannel channel_;
  Mappings mappings_;
  DeviceClaim claim_;
  std::latch configured_{1};  // Publishes `communicator_` to the other ring's thread.
  std::optional<Backend> backend_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<std::stop_callback<std::function<void()>>> on_failure_;

  Mutex mutex_;
  Outbox replies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_CHILD_WORKER_H_
