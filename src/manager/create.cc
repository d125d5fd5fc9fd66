// From options to a connected Manager.

#include "manager/create.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <utility>
#include <vector>

#include "backends/host/connector.h"
#include "base/environment.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "checkpoint/run_folder.h"
#include "client/grpc_link.h"
#include "manager/settings.h"
#include "manager/step_loop.h"
#include "shards/rendezvous.h"

namespace stayline {
namespace {

// A replica in a container cannot get at its launcher's. The event log warns of that.
StatusPage OpenPage(int shard) {
  const std::string path = Environment(kStatusPageVariable);
  return path.empty() ? StatusPage() : StatusPage::Attach(path, shard).value_or(StatusPage());
}

// Marks the page as this Manager's, and returns what it says of the one before.
std::optional<protocol::LastStep> TakeOver(const StatusPage& page, const std::string& job) {
  const StatusPage::Stage stage = page->stage.exchange(StatusPage::Stage::kJoined);
  const uint64_t hash = Hash(BytesOf(job));
  if (page->job.exchange(hash) != hash || stage > StatusPage::Stage::kFinishing) {
    page->held = page->begun = page->saved_step = 0;
    page->open = false;
  }
  if (page->held == 0 && !page->open) return std::nullopt;
  return protocol::LastStep{Step(page->held), Step(page->begun), page->open};
}

// A run with no id gets one that nobody can ask for by accident.
absl::StatusOr<std::filesystem::path> FindRunFolder(const ManagerOptions& options,
                                                    shards::ShardGroup& shards) {
  const shards::Note id = shards.Settle("name its run", {}, [&](auto) {
    return shards::Note{.data = options.run_id.empty() ? RandomHex(8) : options.run_id};
  });
  RETURN_IF_ERROR(id.status);
  const std::filesystem::path launchers = Environment(kRunFolderVariable);
  if (launchers.empty())
    return checkpoint::RunFolder(checkpoint::StateHome(), options.job, id.data);
  return options.job == Environment(kJobVariable) ? launchers
                                                  : checkpoint::FolderOfJob(launchers, options.job);
}

absl::StatusOr<Equipment> Equip(std::shared_ptr<ProcessGroup> group,
                                const ManagerOptions& options) {
  ASSIGN_OR_RETURN(host::Connector votes, host::Connector::Open(options.network, BackendKind::kHost,
                                                                host::kCollectiveLane));
  ASSIGN_OR_RETURN(net::Listener heal_listener, net::Listener::Open(options.network));
  EventLog events;
  if (options.shard == 0) {  // Events are the replica's, so one shard tells them.
    ASSIGN_OR_RETURN(events, EventLog::Open({options.replica}, options.events_path,
                                            Environment(kLauncherPipeVariable)));
  }
  const checkpoint::Owner owner = {options.job, options.shard, options.shard_count};
  std::optional<checkpoint::Folder> folder;
  if (!options.checkpoints.folder.empty()) {
    RETURN_IF_ERROR(folder.emplace(options.checkpoints.folder, owner).Prepare());
  }
  return Equipment{.group = std::move(group),
                   .votes = std::move(votes),
                   .heal_listener = std::move(heal_listener),
                   .liveness = LivenessFutex::Create(),
                   .events = std::move(events),
                   .page = OpenPage(options.shard),
                   .owner = owner,
                   .job_folder = std::move(folder),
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

  protocol::Hello identity = IdentityOf(options);
  if (options.shard == 0) identity.predecessor = TakeOver(equipment.page, options.job);

  shards::Connections connections;
  if (options.shard_count > 1) {
    ASSIGN_OR_RETURN(connections,
                     shards::Rendezvous({IdentityOf(options), options.network,
                                         options.connect_timeout, options.timeout, options.cancel},
                                        make_link(lighthouse)));
  }
  auto council = std::make_unique<Council>(options, std::move(identity), std::move(connections),
                                           options.shard == 0 ? make_link(lighthouse) : nullptr);
  RETURN_IF_ERROR(council->Convene(options));
  if (*options.checkpoints.auto_save) {
    ASSIGN_OR_RETURN(const std::filesystem::path own, FindRunFolder(options, council->shards()));
    // It is removed in the end, which a folder that was asked for must not be.
    if (!checkpoint::IsSameFolder(own, options.checkpoints.folder))
      equipment.run_folder.emplace(own, equipment.owner);
  }
  // A job that resumes does not need replica 0, whose machine may be why it has to.
  const bool resumes = std::ranges::any_of(equipment.folders(), [](const auto* folder) {
    return !folder->List().value_or(std::vector<Version>()).empty();
  });
  if (AwaitsFirstReplica(options) && !resumes) {
    council->With(std::mem_fn(&protocol::MemberRules::AwaitFirstReplica));
  }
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
