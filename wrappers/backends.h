// The backends by their kinds.

#ifndef STAYLINE_WRAPPERS_BACKENDS_H_
#define STAYLINE_WRAPPERS_BACKENDS_H_

#include <memory>
#include <utility>

#include "absl/status/statusor.h"

#include "backends/host/connector.h"
#include "backends/nccl/predecessors.h"
#include "group/communicator.h"
#include "group/device_claim.h"
#include "stayline/backend_options.h"

namespace stayline {

// Checks `options`, has `claim` take the GPU that they name, and opens the group's listener.
absl::StatusOr<net::Listener> OpenListener(const BackendOptions& options, DeviceClaim& claim);

// Opens one communicator of a group after another, and outlives them.
class Backend {
 public:
  // `staged` is for a Baby group's child, whose buffers may come by stager.
  Backend(const BackendOptions& options, std::unique_ptr<host::LinkPool> pool, bool staged)
      : kind_(options.kind),
        staged_(staged),
        pool_(std::move(pool)),
        predecessors_(options.abort_timeout) {}

  // `gpu` is the group's, if it has taken one.
  absl::StatusOr<std::unique_ptr<Communicator>> Open(host::Configuration configuration, Gpu* gpu,
                                                     const host::SocketObserver& on_lent);

 private:
  const BackendKind kind_;
  const bool staged_;
  const std::unique_ptr<host::LinkPool> pool_;
  nccl::Predecessors predecessors_;
};

}  // namespace stayline

#endif  // STAYLINE_WRAPPERS_BACKENDS_H_
