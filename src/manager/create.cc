// From options to a connected Manager.

#include "manager/create.h"

#include <functional>
#include <utility>
#include <vector>

#include "backends/host/switchboard.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/status.h"
#include "client/grpc_link.h"
#include "crew/muster.h"
#include "manager/settings.h"
#include "manager/step_loop.h"

namespace stayline {
namespace {

absl::StatusOr<Equipment> Equip(std::shared_ptr<ProcessGroup> group,
                                const ManagerOptions& options) {
  ASSIGN_OR_RETURN(
      host::Switchboard votes,
      host::Switchboard::Open(options.network, BackendKind::kHost, host::kCollectiveLane));
  ASSIGN_OR_RETURN(net::Listener heal_listener, net::Listener::Open(options.network));
  EventLog events;
  if (options.shard == 0) {  // Events are the replica's, so one shard tells them.
    ASSIGN_OR_RETURN(events, EventLog::Open({options.replica}, options.events_path,
                                            Environment(kLauncherPipeVariable)));
  }
  std::optional<checkpoint::Folder> folder;
  if (!options.checkpoints.folder.empty()) {
    ASSIGN_OR_RETURN(folder,
                     checkpoint::Folder::Open(options.checkpoints.folder,
                                              {options.job, options.shard, options.shard_count}));
  }
  return Equipment{.group = std::move(group),
                   .votes = std::move(votes),
                   .heal_listener = std::move(heal_listener),
                   .life = Life::Create(),
                   .events = std::move(events),
                   .folder = std::move(folder),
                   .timeout = options.timeout};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Manager>> CreateManager(std::shared_ptr<ProcessGroup> group,
                                                       const ManagerOptions& given,
                                                       const LinkFactory& make_link) {
  if (group == nullptr) return Error(kBadArgument, "the process group is null");
  ASSIGN_OR_RETURN(ManagerOptions options, Resolve(given));
  ASSIGN_OR_RETURN(const client::Endpoint lighthouse, client::Endpoint::Of(options.lighthouse));
  if (options.network.route_to.empty()) options.network.route_to = lighthouse.address.ToString();
  ASSIGN_OR_RETURN(Equipment equipment, Equip(std::move(group), options));

  crew::Lines lines;
  if (options.shard_count > 1) {
    ASSIGN_OR_RETURN(lines, crew::Muster({IdentityOf(options), options.network,
                                          options.connect_timeout, options.timeout, options.cancel},
                                         make_link(lighthouse)));
  }
  auto council = std::make_unique<Council>(options, std::move(lines),
                                           options.shard == 0 ? make_link(lighthouse) : nullptr);
  // A job that resumes does not need replica 0, whose machine may be why it has to.
  const bool resumes = equipment.folder.has_value() &&
                       !equipment.folder->List().value_or(std::vector<Version>()).empty();
  if (AwaitsFirstReplica(options) && !resumes) {
    council->With(std::mem_fn(&protocol::MemberRules::AwaitFirstReplica));
  }
  RETURN_IF_ERROR(council->Convene(options));
  if (options.shard == 0) {
    LogInfo(options.replica, " of job ", options.job, " has reached the lighthouse at ",
            lighthouse.address.ToString(), "; peers will find it at ",
            equipment.heal_listener.address().host);
  }
  return std::make_unique<StepLoop>(options, std::move(equipment), std::move(council));
}

absl::StatusOr<std::unique_ptr<Manager>> Manager::Create(std::shared_ptr<ProcessGroup> group,
                                                         const ManagerOptions& options) {
  return CreateManager(std::move(group), options, client::MakeGrpcLink);
}

}  // namespace stayline
