// From options to a connected Manager.

#include "manager/create.h"

#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

#include "base/environment.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "checkpoint/run_folder.h"
#include "client/endpoints.h"
#include "client/grpc_link.h"
#include "manager/manager_impl.h"
#include "manager/settings.h"
#include "manager/standalone.h"
#include "shards/rendezvous.h"

namespace stayline {
namespace {

absl::StatusOr<Executor::Resources> OpenResources(std::shared_ptr<ProcessGroup> group,
                                                  const ManagerOptions& options) {
  ASSIGN_OR_RETURN(net::Listener for_votes, net::Listener::Open(options.network));
  ASSIGN_OR_RETURN(auto votes, host::LinkPool::Open(std::move(for_votes)));
  ASSIGN_OR_RETURN(net::Listener heal, net::Listener::Open(options.network));
  CheckpointStore checkpoints({.owner = {options.job, options.shard, options.shard_count},
                               .resume_anyway = *options.checkpoints.resume_anyway,
                               .timeout = options.timeout});
  if (!options.checkpoints.folder.empty()) {
    RETURN_IF_ERROR(checkpoints.Use(protocol::Folder::kJob, options.checkpoints.folder).Prepare());
  }
  // A replica in a container cannot get at its launcher's memory. The event log warns of that.
  if (auto store = checkpoint::SnapshotStore::Attach(Environment(kSnapshotsVariable)); store.ok()) {
    const std::string job =
        absl::StrJoin({options.job, options.run_id, options.checkpoints.folder}, "\n");
    checkpoints.UseStore(*std::move(store), Hash(BytesOf(job)));
  }
  ASSIGN_OR_RETURN(Reporter reporter, Reporter::Open(options));
  return Executor::Resources{
      {std::move(group), std::move(votes), std::move(heal), LivenessFutex::Create()},
      std::move(checkpoints),
      std::move(reporter)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Manager>> CreateManager(std::shared_ptr<ProcessGroup> group,
                                                       const ManagerOptions& given,
                                                       const client::LinkFactory& make_link) {
  if (group == nullptr) return Error(kBadArgument, "the process group is null");
  ASSIGN_OR_RETURN(ManagerOptions options, Resolve(given));
  const bool standalone = options.lighthouse.empty();
  std::vector<client::Endpoint> lighthouses;
  if (standalone) {
    options.network.interface = "127.0.0.1";  // Nobody is to connect.
  } else {
    ASSIGN_OR_RETURN(lighthouses, client::ParseEndpoints(options.lighthouse));
  }
  if (options.network.route_to.empty()) options.network.route_to = client::AddressesOf(lighthouses);
  ASSIGN_OR_RETURN(Executor::Resources resources, OpenResources(std::move(group), options));
  const std::string host = resources.endpoints.heal.address().host;

  shards::Connections siblings = {.nonce = RandomNonce()};
  if (options.shard_count > 1) {
    const shards::RendezvousOptions how = {IdentityOf(options), options.network,
                                           options.connect_timeout, options.timeout,
                                           options.cancel};
    ASSIGN_OR_RETURN(siblings, shards::Rendezvous(how, lighthouses, make_link));
  }
  if (*options.checkpoints.auto_save) {
    // A run with no id gets one that nobody can ask for by accident.
    const std::filesystem::path own = checkpoint::OwnRunFolder(
        options.job,
        options.run_id.empty() ? absl::StrFormat("%016x", siblings.nonce) : options.run_id);
    // It is removed in the end, which a folder that was asked for must not be.
    if (!checkpoint::IsSameFolder(own, options.checkpoints.folder)) {
      resources.checkpoints.Use(protocol::Folder::kRun, own);
    }
  }

  std::unique_ptr<client::Link> link;
  if (options.shard == 0) {
    link = standalone ? MakeStandaloneLink() : client::MakeFailoverLink(lighthouses, make_link);
  }
  auto manager = std::make_unique<ManagerImpl>(options, std::move(resources), std::move(siblings),
                                               std::move(link));
  RETURN_IF_ERROR(manager->Open());
  if (standalone) {
    LogInfo("running as one replica, by itself; for more, use `stayline run --replicas N`");
  } else if (options.shard == 0) {
    LogInfo(options.replica, " of job ", options.job, " has reached ",
            lighthouses.size() == 1 ? "the lighthouse" : "one of the lighthouses", " at ",
            client::AddressesOf(lighthouses), "; peers will find it at ", host);
  }
  return manager;
}

absl::StatusOr<std::unique_ptr<Manager>> Manager::Create(std::shared_ptr<ProcessGroup> group,
                                                         const ManagerOptions& options) {
  return CreateManager(std::move(group), options, client::MakeGrpcLink);
}

}  // namespace stayline
