#include "stayline/process_group_wrapper.h"

#include <string>
#include <utility>

#include "base/status.h"
#include "wrappers/backends.h"
#include "wrappers/forwarding.h"
#include "wrappers/rebuilder.h"

namespace stayline {

absl::StatusOr<std::shared_ptr<ProcessGroupWrapper>> ProcessGroupWrapper::Create(
    const BackendOptions& options) {
  const auto claim = std::make_shared<DeviceClaim>();
  ASSIGN_OR_RETURN(net::Listener listener, OpenListener(options, *claim));
  const std::string handle = listener.handle();
  ASSIGN_OR_RETURN(auto pool, host::LinkPool::Open(std::move(listener)));
  const auto backend = std::make_shared<Backend>(options, std::move(pool), false);
  const auto open = [backend, claim](host::Configuration configuration,
                                     const host::SocketObserver& on_lent) {
    return backend->Open(std::move(configuration), claim->gpu(), on_lent);
  };
  return std::make_shared<Forwarding<ProcessGroupWrapper>>(
      std::make_shared<Rebuilder>(handle, options, claim, open));
}

}  // namespace stayline
