#include "backends/host/connector.h"

#include <map>
#include <utility>

#include "base/hash.h"
#include "base/status.h"
#include "net/contact.h"

namespace stayline::host {
namespace {

absl::StatusOr<net::Contact> CheckHandle(const std::string& handle, const net::Contact& own) {
  ASSIGN_OR_RETURN(net::Contact contact, net::Contact::FromHandle(handle));
  if (contact.backend != own.backend) {
    return Error(kRanksDisagree, "it does not use ",
                 own.backend == BackendKind::kNccl ? "NCCL" : "the host backend",
                 ", as this rank does; give all the same STAYLINE_BACKEND");
  }
  RETURN_IF_ERROR(contact.CheckEncrypts(own.encrypts));
  return contact;
}

// Ranks that listen on one address, and would share memory, count as one host. All ranks work that
// out alike, and only speed depends on its being true.
absl::StatusOr<std::vector<int>> CheckHandles(const Roster& roster,
                                              const std::vector<std::string>& handles) {
  ASSIGN_OR_RETURN(const net::Contact own, net::Contact::FromHandle(handles[roster.rank()]));
  std::map<std::string, int> numbers;
  std::vector<int> hosts;
  for (const std::string& handle : handles) {
    const absl::StatusOr<net::Contact> contact = CheckHandle(handle, own);
    if (!contact.ok()) {
      return Annotate(contact.status(), roster.Describe(Rank(static_cast<int>(hosts.size()))));
    }
    const std::string& host = contact->local_name.empty() ? handle : contact->tcp.host;
    hosts.push_back(numbers.try_emplace(host, numbers.size()).first->second);
  }
  return hosts;
}

}  // namespace

absl::StatusOr<Configuration> Configuration::Check(const ConfigureOptions& options,
                                                   const std::string& own_handle) {
  const absl::Time deadline = SteadyNow() + options.timeout;
  ASSIGN_OR_RETURN(Roster roster, Roster::Create(options, own_handle));
  ASSIGN_OR_RETURN(std::vector<int> hosts, CheckHandles(roster, options.handles));
  if (options.cancel.stop_requested()) return Error(kAborted, "aborted");

  Members members = {
      .session = Hash(BytesOf(options.id)), .rank = roster.rank(), .handles = options.handles};
  for (const std::string& handle : options.handles) members.ids.push_back(IdOf(handle));
  members.roster = Hash(std::as_bytes(std::span(members.ids)));
  Topology topology = Topology::Of(roster, members.ids, std::move(hosts));
  using enum CommunicatorState::Logging;
  return Configuration{
      .comm_state = std::make_shared<CommunicatorState>(
          std::move(roster), options.timeout, options.expect_losses ? kAllButLosses : kAll),
      .members = std::make_shared<const Members>(std::move(members)),
      .topology = std::move(topology),
      .deadline = deadline,
      .cancel = options.cancel};
}

absl::StatusOr<Connections> Connections::Join(LinkPool& pool, Configuration configuration,
                                              Lane last, const SocketObserver& on_lent) {
  Connections connections = {std::move(configuration)};
  for (int lane = 0; lane <= last; ++lane) {
    ASSIGN_OR_RETURN(
        connections.lanes[lane],
        pool.Join(static_cast<Lane>(lane), connections.configuration.members, on_lent));
  }
  return connections;
}

absl::StatusOr<std::unique_ptr<Communicator>> Connect(
    const ConfigureOptions& options, const std::string& own_handle,
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<Communicator>>(Configuration)> open) {
  absl::StatusOr<Configuration> checked = Configuration::Check(options, own_handle);
  absl::StatusOr<std::unique_ptr<Communicator>> communicator =
      checked.ok() ? open(*std::move(checked)) : checked.status();
  RETURN_IF_ERROR(Annotate(communicator.status(), "configuring ", options.id));
  return communicator;
}

}  // namespace stayline::host
