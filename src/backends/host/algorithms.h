// The collectives, written against a Mesh on which Begin has been called. Each returns when this
// rank's buffers are no longer needed.

#ifndef STAYLINE_BACKENDS_HOST_ALGORITHMS_H_
#define STAYLINE_BACKENDS_HOST_ALGORITHMS_H_

#include "absl/status/status.h"

#include "backends/host/mesh.h"
#include "stayline/operation.h"

namespace stayline::host {

absl::Status AllReduce(Mesh& mesh, const Operation& operation);
absl::Status Broadcast(Mesh& mesh, const Operation& operation);
absl::Status AllGather(Mesh& mesh, const Operation& operation);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_ALGORITHMS_H_
