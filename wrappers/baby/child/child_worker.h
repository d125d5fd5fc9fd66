// The body of stayline-baby: the far end of a BabyCommunicator.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_CHILD_WORKER_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_CHILD_WORKER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <latch>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "base/fd.h"
#include "base/mutex.h"
#include "device/gpu.h"
#include "group/communicator.h"
#include "stayline/wire/baby.pb.h"
#include "wrappers/baby/child_channel.h"
#include "wrappers/backends.h"

namespace stayline::baby {

// The parent's regions, each mapped from its first use until it is forgotten. Thread-safe.
class Mappings {
 public:
  explicit Mappings(Fd arena) : arena_(std::move(arena)) {}

  // `gpu` is null for a region on the host.
  absl::StatusOr<std::byte*> BaseOf(const wire::baby::Region& region, Gpu* gpu);
  void Forget(uint64_t id);

 private:
  absl::StatusOr<Gpu::Memory> Map(const wire::baby::Region& region, Gpu* gpu) const;

  const Fd arena_;
  Mutex mutex_;
  std::map<uint64_t, Gpu::Memory> mapped_ ABSL_GUARDED_BY(mutex_);
};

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
  // Gives the parent a copy of a connection.
  void Share(host::Lane lane, const std::shared_ptr<const net::Socket>& socket);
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
