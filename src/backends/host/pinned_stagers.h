// How the host backend gets at buffers that are on a GPU.

#ifndef STAYLINE_BACKENDS_HOST_PINNED_STAGERS_H_
#define STAYLINE_BACKENDS_HOST_PINNED_STAGERS_H_

#include <map>
#include <memory>
#include <stop_token>

#include "absl/status/statusor.h"

#include "base/mutex.h"
#include "device/bounce_buffer.h"
#include "group/task.h"

namespace stayline::host {

// Makes the stagers that bring GPU buffers through pinned host memory. A window is set up when its
// staging slot is first used. Thread-safe.
class PinnedStagers {
 public:
  // `stop` ends their waits for the buffers' streams.
  absl::StatusOr<std::shared_ptr<Stager>> For(const Task& task, const std::stop_token& stop);

 private:
  Mutex mutex_;
  std::map<int, BounceBuffer> bounce_buffers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_PINNED_STAGERS_H_
