#include "manager/checkpoint_store.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/abandonable.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/memory_limit.h"
#include "base/status.h"
#include "checkpoint/resharding.h"
#include "checkpoint/run_folder.h"

namespace stayline {
namespace {

using checkpoint::Reader;
using checkpoint::SnapshotStore;
using protocol::Folder;

// `manifest` is changed to fit, if the user has said to resume anyway.
absl::Status CheckFits(const heal::Registry& registry, heal::Snapshot& manifest, bool anyway,
                       decltype(&heal::Registry::CheckFits) check) {
  const ReplicaName source = {"the checkpoint"};
  absl::Status fit = (registry.*check)(manifest, source);
  if (fit.code() != kRanksDisagree) return fit;
  registry.Adopt(manifest);
  if (!(registry.*check)(manifest, source).ok()) {
    return WithSuffix(fit, "; to start over, use another folder");
  }
  if (anyway) {
    LogWarning("resuming anyway, and all that the checkpoint holds replaces this run's values: ",
               fit.message());
    return absl::OkStatus();
  }
  return WithSuffix(fit, "; undo that change, or to start over, use another folder. If no ",
                    "tensor's shape has changed, you can also resume with all that the checkpoint "
                    "holds in place of this ",
                    "run's values: add --resume_anyway or set ", kResumeAnywayVariable, "=1");
}

}  // namespace

const checkpoint::Folder& CheckpointStore::Use(Folder folder, const std::filesystem::path& path) {
  return (folder == Folder::kJob ? job_folder_ : run_folder_).emplace(path, options_.owner);
}

std::vector<Folder> CheckpointStore::folders() const {
  std::vector<Folder> in_use;
  if (job_folder_.has_value()) in_use.push_back(Folder::kJob);
  if (run_folder_.has_value()) in_use.push_back(Folder::kRun);
  return in_use;
}

checkpoint::Folder CheckpointStore::Get(Folder folder) const {
  if (folder != Folder::kAside) return *(folder == Folder::kJob ? job_folder_ : run_folder_);
  const checkpoint::Folder& first = job_folder_.has_value() ? *job_folder_ : *run_folder_;
  return {first.path() / checkpoint::kUnverified, options_.owner};
}

protocol::result::Checkpoints CheckpointStore::List(absl::Duration patience) const {
  using protocol::result::Checkpoints;
  const auto scan = [job = job_folder_, run = run_folder_] {
    using Versions = std::vector<Version>;
    const absl::StatusOr<Versions> of_job = job ? job->List() : Versions();
    const absl::StatusOr<Versions> of_run = run ? run->List() : Versions();
    return Checkpoints{of_job.status(), of_job.value_or(Versions()), of_run.value_or(Versions())};
  };
  Checkpoints found = RunOrAbandon(patience, scan).value_or(Checkpoints());
  if (!store_.has_value()) return found;
  for (const SnapshotStore::Label& label : store_->List(options_.owner.shard)) {
    if (label.job == job_in_store_) found.in_memory.push_back(label.version);
  }
  return found;
}

std::string CheckpointStore::PathOf(Folder folder, const Version& version) const {
  return folder == Folder::kMemory ? "the launcher's memory" : Get(folder).PathOf(version);
}

void CheckpointStore::UseStore(SnapshotStore store, uint64_t job) {
  store_ = std::move(store);
  job_in_store_ = job;
}

SnapshotStore::Label CheckpointStore::LabelOf(const Version& version) const {
  const std::vector<Folder> in_use = folders();
  return {job_in_store_, options_.owner.shard, options_.owner.shard_count, version,
          in_use.empty() ? "" : Get(in_use[0]).path().native()};
}

absl::StatusOr<SnapshotStore::Snapshot> CheckpointStore::Claim(const Version& version,
                                                               uint64_t size) const {
  return store_->Claim(LabelOf(version), size, [] { return AvailableMemory(); });
}

std::vector<checkpoint::Extent> CheckpointStore::Reserve(uint64_t size) const {
  return store_->Reserve(LabelOf({}), size, [] { return AvailableMemory(); });
}

// After a failure the one before still stands.
void CheckpointStore::Seal(const SnapshotStore::Snapshot& snapshot) const {
  store_->Seal(snapshot).IgnoreError();
}

void CheckpointStore::ClearStore() const {
  if (store_.has_value()) store_->Clear(job_in_store_);
}

void CheckpointStore::BeginWrite(Folder folder, const checkpoint::BackgroundWrite::Options& options,
                                 std::shared_ptr<checkpoint::Spool> bytes) {
  EndWrite();
  std::erase_if(writes_, [](const auto& write) { return write->ended(); });
  writes_.push_back(
      std::make_unique<checkpoint::BackgroundWrite>(Get(folder), options, std::move(bytes)));
}

bool CheckpointStore::IsStuck(Folder folder) const {
  return std::ranges::any_of(writes_,
                             [&](const auto& write) { return write->IsStuckIn(Get(folder)); });
}

bool CheckpointStore::is_writing() const { return !writes_.empty() && !write().ended(); }

// A shard whose hook has failed may have begun none.
void CheckpointStore::EndWrite() {
  if (!writes_.empty()) write().Cancel(Error(kAborted, "it was given up"));
}

absl::StatusOr<checkpoint::ShardFile> CheckpointStore::Find(
    const protocol::action::OpenCheckpoint& wanted) const {
  const auto& [folder, version] = wanted;
  absl::Status missing = Error(kAborted, "it is missing");
  const std::string path = PathOf(folder, version);
  if (folder == Folder::kMemory) {
    if (!store_.has_value()) return missing;
    ASSIGN_OR_RETURN(const SnapshotStore::Snapshot snapshot, store_->Open(LabelOf(version)));
    ASSIGN_OR_RETURN(Reader reader, Reader::Open(snapshot.bytes, ""));
    return checkpoint::ShardFile{path, std::move(reader)};
  }
  if (access(path.c_str(), F_OK) == 0 || errno != ENOENT) {
    ASSIGN_OR_RETURN(Reader reader, Reader::Open(path));
    RETURN_IF_ERROR(reader.CheckOwner({owner().job, owner().shard, reader.owner().shard_count}));
    return checkpoint::ShardFile{path, std::move(reader)};
  }
  const std::string of_first = checkpoint::Folder(Get(folder).path(), {}).PathOf(version);
  absl::StatusOr<Reader> first = Reader::Open(of_first);
  if (!first.ok() || first->owner().shard_count > owner().shard) return missing;
  return checkpoint::ShardFile{of_first, *std::move(first)};
}

absl::StatusOr<std::unique_ptr<heal::Restoration>> CheckpointStore::Open(
    const protocol::action::OpenCheckpoint& wanted, const heal::Registry& registry,
    heal::Progress& progress, const checkpoint::OnProgress& on_progress) const {
  ASSIGN_OR_RETURN(checkpoint::ShardFile file, Find(wanted));
  const heal::Snapshot& manifest = file.reader.manifest();
  if (manifest.version != wanted.version) return Error(kCorrupt, "it holds another step");
  const bool reshards =
      wanted.folder != Folder::kMemory && (file.reader.owner().shard_count != owner().shard_count ||
                                           checkpoint::WantsResharding(registry, manifest));
  ASSIGN_OR_RETURN(heal::Restoration::Origin origin,
                   reshards ? Reshard(file.path, registry, on_progress)
                            : Read(std::move(file.reader), registry, on_progress));
  progress.Clear();
  return std::make_unique<heal::Restoration>(registry, std::move(origin), progress);
}

absl::StatusOr<heal::Restoration::Origin> CheckpointStore::Read(
    Reader file, const heal::Registry& registry, const checkpoint::OnProgress& on_progress) const {
  const auto reader = std::make_shared<const Reader>(std::move(file));
  RETURN_IF_ERROR(reader->Verify(on_progress));
  const auto check = [&registry, anyway = options_.resume_anyway](heal::Snapshot& manifest) {
    return CheckFits(registry, manifest, anyway, &heal::Registry::CheckFits);
  };
  const auto read = [=](const auto& targets) { return reader->Into(targets, on_progress); };
  return heal::Restoration::Origin{reader->manifest(), check, read, options_.timeout};
}

// To the Restoration this is a state with no buffers, for the hooks read what they need.
absl::StatusOr<heal::Restoration::Origin> CheckpointStore::Reshard(
    const std::string& path, const heal::Registry& registry,
    const checkpoint::OnProgress& on_progress) const {
  absl::StatusOr<std::vector<checkpoint::ShardFile>> files = checkpoint::OpenShardFiles(path);
  if (!files.ok())
    return Error(kCorrupt, "to reshard it takes all its files: ", files.status().message());
  for (size_t shard = owner().shard; shard < files->size(); shard += owner().shard_count) {
    const auto& [name, reader] = (*files)[shard];
    RETURN_IF_ERROR(Annotate(reader.Verify(on_progress), name));
  }
  const checkpoint::Resharding resharding(registry, *std::move(files), on_progress);
  const auto check = [=, &registry, anyway = options_.resume_anyway](heal::Snapshot& /*empty*/) {
    absl::StatusOr<heal::Snapshot> manifest = resharding.Manifest();
    return manifest.ok() ? CheckFits(registry, *manifest, anyway, &heal::Registry::CheckLayout)
                         : manifest.status();
  };
  return heal::Restoration::Origin{.check = check,
                                   .read = [](const auto& /*none*/) { return absl::OkStatus(); },
                                   .timeout = options_.timeout,
                                   .load = [resharding] { return resharding.Load(); }};
}

}  // namespace stayline
