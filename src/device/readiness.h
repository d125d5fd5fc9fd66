// Orders an operation after the work that its caller has queued on a GPU.

#ifndef STAYLINE_DEVICE_READINESS_H_
#define STAYLINE_DEVICE_READINESS_H_

#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "device/gpu.h"
#include "stayline/buffer.h"

namespace stayline {

// The point on the callers' streams from which some GPU buffers may be used.
class Readiness {
 public:
  // Takes in all that the buffer's stream holds now. On the caller's thread, since a default stream
  // may be that thread's own.
  absl::Status Add(Gpu& gpu, const Buffer& buffer);

  // Makes `stream` wait for it.
  absl::Status Order(Gpu& gpu, void* stream) const;

  absl::StatusOr<bool> Reached() const;
  absl::Status Await(absl::Time deadline, const std::stop_token& stop) const;
  static absl::Status TimedOut();

  // Nobody is going to wait for it any more, so it announces that the GPU may hang. Await does so
  // when it gives up.
  void Abandon() const;
  absl::Time since() const { return since_; }

 private:
  struct Mark {
    Gpu* gpu;
    void* stream;
    Gpu::Event event;
  };

  std::vector<Mark> marks_;
  absl::Time since_;  // Of the first mark.
};

}  // namespace stayline

#endif  // STAYLINE_DEVICE_READINESS_H_
