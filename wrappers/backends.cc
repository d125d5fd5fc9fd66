#include "wrappers/backends.h"

#include <utility>

#include "backends/host/host_communicator.h"
#include "backends/nccl/library.h"
#include "backends/nccl/nccl_communicator.h"
#include "base/status.h"

namespace stayline {

absl::StatusOr<net::Listener> OpenListener(const BackendOptions& options, DeviceClaim& claim) {
  if (options.kind > BackendKind::kNccl) return Error(kUnsupported, "unknown backend");
  if (options.abort_timeout <= absl::ZeroDuration()) {
    return Error(kBadArgument, "abort_timeout must be positive");
  }
  // Several ids are a mistake on any machine, so that is said first.
  if (options.kind == BackendKind::kNccl && options.device_ids.size() <= 1) {
    RETURN_IF_ERROR(nccl::Library::Load().status());
  }
  RETURN_IF_ERROR(claim.Name(options.device_ids));
  return net::Listener::Open(options.network, options.kind);
}

absl::StatusOr<std::unique_ptr<Communicator>> Backend::Open(host::Configuration configuration,
                                                            Gpu* gpu,
                                                            const host::SocketObserver& on_lent) {
  const host::Lane last = kind_ == BackendKind::kNccl ? host::kSignalLane : host::kMessageLane;
  ASSIGN_OR_RETURN(host::Connections connections,
                   host::Connections::Join(*pool_, std::move(configuration), last, on_lent));
  if (kind_ == BackendKind::kHost) return host::HostCommunicator::Open(std::move(connections));
  return nccl::OpenCommunicator(std::move(connections), gpu, staged_, predecessors_);
}

}  // namespace stayline
