#include "backends/host/host_backend.h"

#include <utility>

#include "backends/host/connect.h"
#include "backends/host/host_communicator.h"
#include "base/status.h"
#include "net/listener.h"

namespace stayline::host {
namespace {

class HostBackend final : public Backend {
 public:
  explicit HostBackend(net::Listener listener) : listener_(std::move(listener)) {}

  const std::string& handle() const override { return listener_.handle(); }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(const ConfigureOptions& options) override {
    absl::StatusOr<std::unique_ptr<Communicator>> communicator = TryConnect(options);
    RETURN_IF_ERROR(Annotate(communicator.status(), "configuring ", options.id));
    return communicator;
  }

 private:
  absl::StatusOr<std::unique_ptr<Communicator>> TryConnect(const ConfigureOptions& options) {
    ASSIGN_OR_RETURN(Roster roster, Roster::Create(options, handle()));
    ASSIGN_OR_RETURN(Connections connections, ConnectAll(listener_, roster, options));
    return std::make_unique<HostCommunicator>(std::move(roster), std::move(connections),
                                              options.timeout);
  }

  net::Listener listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const NetworkOptions& options) {
  ASSIGN_OR_RETURN(net::Listener listener, net::Listener::Open(options));
  return std::make_unique<HostBackend>(std::move(listener));
}

}  // namespace stayline::host
