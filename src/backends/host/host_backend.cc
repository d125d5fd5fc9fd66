#include "backends/host/host_backend.h"

#include <optional>
#include <utility>

#include "backends/host/connect.h"
#include "backends/host/host_communicator.h"
#include "base/status.h"
#include "net/listener.h"

namespace stayline::host {
namespace {

class HostBackend final : public Backend {
 public:
  HostBackend(net::Listener listener, Traffic traffic)
      : listener_(std::move(listener)), traffic_(traffic) {}

  const std::string& handle() const override { return listener_.handle(); }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(const ConfigureOptions& options) override {
    absl::StatusOr<std::unique_ptr<Communicator>> communicator = TryConnect(options);
    RETURN_IF_ERROR(Annotate(communicator.status(), "configuring ", options.id));
    return communicator;
  }

 private:
  absl::StatusOr<std::unique_ptr<Communicator>> TryConnect(const ConfigureOptions& options) {
    ASSIGN_OR_RETURN(Roster roster, Roster::Create(options, handle()));
    ASSIGN_OR_RETURN(const net::Waiter waiter,
                     net::Waiter::Create(options.timeout, options.cancel));
    ASSIGN_OR_RETURN(Lane collectives, ConnectLane(listener_, roster, options.handles, 0, waiter));
    std::optional<HostCommunicator::Messaging> messaging;
    if (traffic_ == Traffic::kAll) {
      messaging.emplace();
      ASSIGN_OR_RETURN(messaging->lane, ConnectLane(listener_, roster, options.handles, 1, waiter));
      ASSIGN_OR_RETURN(messaging->doorbell, net::OpenEvent());
    }
    return std::make_unique<HostCommunicator>(std::move(roster), std::move(collectives),
                                              std::move(messaging), options);
  }

  net::Listener listener_;
  const Traffic traffic_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const NetworkOptions& options,
                                                       Traffic traffic) {
  ASSIGN_OR_RETURN(net::Listener listener, net::Listener::Open(options));
  return std::make_unique<HostBackend>(std::move(listener), traffic);
}

}  // namespace stayline::host
