// The NCCL backend, as the wrappers open it. docs/internals/architecture.md lists its parts.

#ifndef STAYLINE_BACKENDS_NCCL_NCCL_COMMUNICATOR_H_
#define STAYLINE_BACKENDS_NCCL_NCCL_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"

#include "backends/host/connector.h"
#include "backends/nccl/predecessors.h"
#include "device/gpu.h"
#include "group/communicator.h"

namespace stayline::nccl {

// A communicator that gives GPU buffers to NCCL, and host buffers to the host backend. It takes all
// three lanes. `gpu` is null if the group has yet to see a GPU buffer. If no rank's is, NCCL is set
// up here, and otherwise in the first collective that needs it. `staged` says that buffers may
// come by stager. `predecessors` outlives the communicator.
absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(host::Connections connections,
                                                               Gpu* gpu, bool staged,
                                                               Predecessors& predecessors);

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_NCCL_COMMUNICATOR_H_
