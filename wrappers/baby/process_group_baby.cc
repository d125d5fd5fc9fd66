#include "stayline/process_group_baby.h"

#include <dlfcn.h>

#include <atomic>
#include <filesystem>
#include <utility>

#include "backends/nccl/library.h"
#include "base/environment.h"
#include "base/status.h"
#include "wrappers/baby/baby_communicator.h"
#include "wrappers/baby/child_spawner.h"
#include "wrappers/backends.h"
#include "wrappers/forwarding.h"
#include "wrappers/rebuilder.h"

namespace stayline {
namespace {

std::string DefaultProgram() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  Dl_info library = {.dli_fname = ""};
  dladdr(reinterpret_cast<void*>(&DefaultProgram), &library);
  for (const fs::path& path :
       {fs::read_symlink("/proc/self/exe", ignored).replace_filename("stayline-baby"),
        fs::canonical(library.dli_fname, ignored).replace_filename(STAYLINE_INSTALLED_BABY)}) {
    if (path.is_absolute() && fs::exists(path, ignored)) return path;
  }
  return STAYLINE_BUILT_BABY;
}

// What a group's children have in common.
class SharedResources {
 public:
  SharedResources(BackendOptions backend, const BabyOptions& options, net::Listener listener,
                  std::shared_ptr<DeviceClaim> claim, std::shared_ptr<baby::Arena> arena)
      : backend_(std::move(backend)),
        spare_(options.spare),
        listener_(std::move(listener)),
        claim_(std::move(claim)),
        arena_(std::move(arena)),
        spawner_([this, program = Setting(options.program, kBabyVariable,
                                          DefaultProgram())] { return Spawn(program); },
                 backend_.abort_timeout) {}

  absl::Status AwaitFirstChild() { return spawner_.AwaitSpare(SteadyNow() + kDefaultTimeout, {}); }

  absl::StatusOr<std::unique_ptr<Communicator>> Open(const host::Configuration& configuration,
                                                     const host::SocketObserver& on_lent) {
    const auto refuse = [this, members = configuration.members] { Refuse(members); };
    baby::ChildSpawner::Spawned child = spawner_.Take(configuration.deadline, configuration.cancel);
    refusing_.reset();
    joined_ = false;
    if (!child.ok()) refuse();
    RETURN_IF_ERROR(child.status());
    const pid_t pid = (*child)->pid();
    auto communicator = std::make_unique<baby::BabyCommunicator>(
        configuration.comm_state, *std::move(child), listener_, on_lent, *arena_, backend_, refuse);
    const absl::Status configured = communicator->Configure(Preparation(), configuration);
    if (spare_) spawner_.PrepareSpare();
    RETURN_IF_ERROR(configured);
    joined_ = true;
    child_pid_ = pid;
    return communicator;
  }

  absl::StatusOr<std::shared_ptr<void>> Allocate(size_t bytes, Device device) {
    if (device.kind > Device::Kind::kCuda) return Error(kUnsupported, "unknown kind of device");
    Gpu* gpu = nullptr;
    if (device.kind == Device::Kind::kCuda) {
      ASSIGN_OR_RETURN(gpu, claim_->Take(device.index));
    }
    ASSIGN_OR_RETURN(const auto region, arena_->Allocate(bytes, gpu, false));
    return std::shared_ptr<void>(region, region->memory.get());
  }

  int child_pid() const { return child_pid_; }

 private:
  // While no child takes calls, peers that still want a connection are told that this rank has
  // left.
  void Refuse(const std::shared_ptr<const host::Members>& members) {
    absl::StatusOr<net::Listener> listener = listener_.Duplicate();
    if (listener.ok()) refusing_ = host::LinkPool::Open(*std::move(listener)).value_or(nullptr);
    // Ranks that have yet to join are refused only a session that the pool has seen end.
    if (refusing_ != nullptr && !joined_)
      refusing_->Join(host::kCollectiveLane, members, {}).IgnoreError();
  }

  wire::baby::Prepare Preparation() const {
    const bool nccl = backend_.kind == BackendKind::kNccl;
    const Gpu* gpu = claim_->gpu();
    wire::baby::Prepare prepare;
    prepare.set_backend(static_cast<uint32_t>(backend_.kind));
    prepare.set_gpu(nccl && gpu != nullptr ? gpu->index() : -1);
    if (nccl) prepare.set_nccl_path((*nccl::Library::Load())->path());
    return prepare;
  }

  baby::ChildSpawner::Spawned Spawn(const std::string& program) const {
    baby::ChildSpawner::Spawned child = baby::ChildProcess::Spawn(program, arena_->file());
    RETURN_IF_ERROR(
        Annotate(child.status(), "the group's helper program, which ", kBabyVariable, " may name"));
    wire::baby::Command command;
    *command.mutable_prepare() = Preparation();
    (*child)->channel().OutboxOf(baby::kCollectives).Post(command);
    return child;
  }

  const BackendOptions backend_;
  const bool spare_;
  const net::Listener listener_;  // Each child takes its calls in turn.
  // For Open, and for the thread of the one communicator that exists between two calls of that.
  std::unique_ptr<host::LinkPool> refusing_;
  const std::shared_ptr<DeviceClaim> claim_;
  const std::shared_ptr<baby::Arena> arena_;
  std::atomic<bool> joined_ = false;  // All ranks have come to the latest Configure.
  std::atomic<int> child_pid_ = 0;
  baby::ChildSpawner spawner_;
};

class Baby final : public Forwarding<ProcessGroupBaby> {
 public:
  Baby(std::shared_ptr<Rebuilder> rebuilder, SharedResources& resources)
      : Forwarding(std::move(rebuilder)), resources_(resources) {}

  absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, Device device) override {
    return resources_.Allocate(bytes, device);
  }
  int child_pid() const override { return resources_.child_pid(); }

 private:
  SharedResources& resources_;  // The rebuilder owns it.
};

}  // namespace

absl::StatusOr<std::shared_ptr<ProcessGroupBaby>> ProcessGroupBaby::Create(
    const BackendOptions& backend, const BabyOptions& options) {
  const auto claim = std::make_shared<DeviceClaim>();
  ASSIGN_OR_RETURN(net::Listener listener, OpenListener(backend, *claim));
  const std::string handle = listener.handle();
  ASSIGN_OR_RETURN(std::shared_ptr<baby::Arena> arena, baby::Arena::Create());
  const auto resources = std::make_shared<SharedResources>(backend, options, std::move(listener),
                                                           claim, std::move(arena));
  RETURN_IF_ERROR(resources->AwaitFirstChild());
  const auto open = [resources](const host::Configuration& configuration,
                                const host::SocketObserver& on_lent) {
    return resources->Open(configuration, on_lent);
  };
  return std::make_shared<Baby>(std::make_shared<Rebuilder>(handle, backend, claim, open),
                                *resources);
}

}  // namespace stayline
