#include "stayline/process_group_wrapper.h"

#include <utility>

#include "base/status.h"
#include "wrappers/backends.h"
#include "wrappers/forwarding.h"
#include "wrappers/rebuilder.h"

namespace stayline {

absl::StatusOr<std::shared_ptr<ProcessGroupWrapper>> ProcessGroupWrapper::Create(
    const BackendOptions& options) {
  const auto claim = std::make_shared<DeviceClaim>();
  ASSIGN_OR_RETURN(host::Connector connector, OpenConnector(options, *claim));
  const auto backend = std::make_shared<Backend>(options, false);
  const auto open = [backend, claim](host::Connections connections) {
    return backend->Open(std::move(connections), claim->gpu());
  };
  return std::make_shared<Forwarding<ProcessGroupWrapper>>(
      std::make_shared<Rebuilder>(std::move(connector), claim, open, options.abort_timeout));
}

}  // namespace stayline
