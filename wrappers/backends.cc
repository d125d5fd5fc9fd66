#include "wrappers/backends.h"

#include <utility>

#include "backends/host/host_communicator.h"
#include "backends/nccl/library.h"
#include "backends/nccl/nccl_communicator.h"
#include "base/status.h"

namespace stayline {

absl::StatusOr<host::Connector> OpenConnector(const BackendOptions& options, DeviceClaim& claim) {
  if (options.kind > BackendKind::kNccl) return Error(kUnsupported, "unknown backend");
  if (options.abort_timeout <= absl::ZeroDuration()) {
    return Error(kBadArgument, "abort_timeout must be positive");
  }
  // Several ids are a mistake on any machine, so that is said first.
  if (options.kind == BackendKind::kNccl && options.device_ids.size() <= 1) {
    RETURN_IF_ERROR(nccl::Library::Load().status());
  }
  RETURN_IF_ERROR(claim.Name(options.device_ids));
  return host::Connector::Open(options.network, options.kind, LastLaneOf(options.kind));
}

host::Lane LastLaneOf(BackendKind kind) {
  return kind == BackendKind::kNccl ? host::kSignalLane : host::kMessageLane;
}

absl::StatusOr<std::unique_ptr<Communicator>> Backend::Open(host::Connections connections,
                                                            Gpu* gpu) {
  if (kind_ == BackendKind::kHost) return host::HostCommunicator::Open(std::move(connections));
  return nccl::OpenCommunicator(std::move(connections), gpu, staged_, predecessors_);
}

}  // namespace stayline
