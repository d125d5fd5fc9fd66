#include "backends/host/connector.h"

#include "backends/host/connect.h"
#include "base/status.h"
#include "net/contact.h"

namespace stayline::host {

absl::StatusOr<Connector> Connector::Open(const NetworkOptions& network, BackendKind backend,
                                          Lane last) {
  ASSIGN_OR_RETURN(net::Listener listener, net::Listener::Open(network, backend));
  return Connector(std::move(listener), backend, last);
}

absl::StatusOr<std::unique_ptr<Communicator>> Connector::Connect(const ConfigureOptions& options,
                                                                 Opener open) {
  absl::StatusOr<Connections> connections = Dial(options);
  absl::StatusOr<std::unique_ptr<Communicator>> communicator =
      connections.ok() ? open(*std::move(connections)) : connections.status();
  RETURN_IF_ERROR(Annotate(communicator.status(), "configuring ", options.id));
  return communicator;
}

absl::StatusOr<Connections> Connector::Dial(const ConfigureOptions& options) {
  Connections connections = {.deadline = SteadyNow() + options.timeout, .cancel = options.cancel};
  ASSIGN_OR_RETURN(Roster roster, Roster::Create(options, handle()));
  for (const Rank peer : roster.peers()) {
    RETURN_IF_ERROR(Annotate(CheckHandle(options.handles[peer]), roster.Describe(peer)));
  }
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(options.timeout, options.cancel));
  for (int lane = 0; lane <= last_; ++lane) {
    ASSIGN_OR_RETURN(connections.lanes.emplace_back(),
                     ConnectLane(listener_, roster, options.handles, lane, waiter));
  }
  connections.comm_state = std::make_shared<CommunicatorState>(
      std::move(roster), options.timeout,
      options.expect_losses ? CommunicatorState::Logging::kAllButLosses
                            : CommunicatorState::Logging::kAll);
  return connections;
}

absl::Status Connector::CheckHandle(const std::string& handle) const {
  ASSIGN_OR_RETURN(const net::Contact contact, net::Contact::FromHandle(handle));
  if (contact.backend == backend_) return absl::OkStatus();
  return Error(kRanksDisagree, "it does not use ",
               backend_ == BackendKind::kNccl ? "NCCL" : "the host backend", ", as this rank does");
}

}  // namespace stayline::host
