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
  SharedResources(BackendOptions backend, const BabyOptions& options,
                  std::shared_ptr<DeviceClaim> claim, std::shared_ptr<baby::Arena> arena)
      : backend_(std::move(backend)),
        spare_(options.spare),
        claim_(std::move(claim)),
        arena_(std::move(arena)),
        spawner_([this, program = Setting(options.program, kBabyVariable,
                                          DefaultProgram())] { return Spawn(program); },
                 backend_.abort_timeout) {}

  absl::Status AwaitFirstChild() { return spawner_.AwaitSpare(SteadyNow() + kDefaultTimeout, {}); }

  absl::StatusOr<std::unique_ptr<Communicator>> Open(host::Connections connections) {
    ASSIGN_OR_RETURN(std::unique_ptr<baby::ChildProcess> child,
                     spawner_.Take(connections.deadline, connections.cancel));
    const pid_t pid = child->pid();
    auto communicator =
        std::make_unique<baby::BabyCommunicator>(connections, std::move(child), *arena_, backend_);
    const absl::Status configured = communicator->Configure(Preparation(), connections);
    if (spare_) spawner_.PrepareSpare();
    RETURN_IF_ERROR(configured);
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
  const std::shared_ptr<DeviceClaim> claim_;
  const std::shared_ptr<baby::Arena> arena_;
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
  ASSIGN_OR_RETURN(host::Connector connector, OpenConnector(backend, *claim));
  ASSIGN_OR_RETURN(std::shared_ptr<baby::Arena> arena, baby::Arena::Create());
  const auto resources =
      std::make_shared<SharedResources>(backend, options, claim, std::move(arena));
  RETURN_IF_ERROR(resources->AwaitFirstChild());
  const auto open = [resources](host::Connections made) {
    return resources->Open(std::move(made));
  };
  return std::make_shared<Baby>(
      std::make_shared<Rebuilder>(std::move(connector), claim, open, backend.abort_timeout),
      *resources);
}

}  // namespace stayline
