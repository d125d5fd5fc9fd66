#ifndef STAYLINE_WRAPPERS_BABY_CHILD_SERVANT_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_SERVANT_H_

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
#include "wrappers/baby/cord.h"
#include "wrappers/backends.h"

namespace stayline::baby {

// Carries out the parent's commands. It never cleans up or recovers: it reports its first error,
// and is killed.
class Servant {
 public:
  Servant(Cord cord, Fd arena);

  // Serves one line, for ever. Each has a thread.
  [[noreturn]] void Serve(Line line);

  // Thread-safe.
  void Send(const wire::baby::Reply& reply);

 private:
  absl::Status Obey(const wire::baby::Command& command);
  absl::Status Prepare(const wire::baby::Prepare& prepare);
  absl::Status Configure(const wire::baby::Configure& configure);
  absl::StatusOr<Task> TaskOf(uint64_t id, const wire::baby::Run& run);
  void Report(uint64_t id, const absl::Status& result);

  const Cord cord_;
  Mappings mappings_;
  DeviceClaim claim_;
  std::latch configured_{1};  // Publishes `communicator_` to the other line's thread.
  std::optional<Backend> backend_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<std::stop_callback<std::function<void()>>> on_failure_;

  Mutex mutex_;
  Outbox replies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_SERVANT_H_
