#include "manager/checkpoint_store.h"

#include <unistd.h>

#include <cerrno>

#include "base/environment.h"
#include "base/log.h"
#include "checkpoint/run_folder.h"

namespace stayline {
namespace {

using protocol::Folder;

// `manifest` is changed to fit, if the user has said to resume anyway.
absl::Status CheckFits(const heal::Registry& registry, heal::Snapshot& manifest, bool anyway) {
  const ReplicaName source = {"the checkpoint"};
  absl::Status fit = registry.CheckFits(manifest, source);
  if (fit.code() != kRanksDisagree) return fit;
  registry.Adopt(manifest);
  if (!registry.CheckFits(manifest, source).ok()) {
    return WithSuffix(fit, "; to start over, use another folder");
  }
  if (anyway) {
    LogWarning("resuming anyway, and all that the checkpoint holds replaces this run's values: ",
               fit.message());
    return absl::OkStatus();
  }
  return WithSuffix(fit, "; to start over, use another folder; to resume ",
                    "on purpose, with all that the checkpoint holds in place of this ",
                    "run's values, add --resume_anyway or set ", kResumeAnywayVariable, "=1");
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

protocol::result::Checkpoints CheckpointStore::List() const {
  using Versions = std::vector<Version>;
  const absl::StatusOr<Versions> of_job = job_folder_ ? job_folder_->List() : Versions();
  const absl::StatusOr<Versions> of_run = run_folder_ ? run_folder_->List() : Versions();
  return {of_job.status(), of_job.value_or(Versions()), of_run.value_or(Versions())};
}

CheckpointStore::Draft::Draft(checkpoint::Folder folder, const Version& version)
    : folder_(std::move(folder)), version_(version), draft_(folder_.DraftPath(version)) {}

CheckpointStore::Draft::~Draft() { unlink(draft_.c_str()); }

absl::Status CheckpointStore::Draft::Write(const heal::Snapshot& snapshot,
                                           const checkpoint::OnProgress& on_progress) {
  folder_.RemoveDrafts(version_);  // First, for this one may need their room.
  RETURN_IF_ERROR(folder_.Prepare());
  return Annotate(checkpoint::Write(draft_, folder_.owner(), snapshot, on_progress), path());
}

absl::StatusOr<std::unique_ptr<heal::Restoration>> CheckpointStore::Open(
    const std::string& path, const Version& version, const heal::Registry& registry,
    heal::Progress& progress, const checkpoint::OnProgress& on_progress) const {
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) return Error(kAborted, "it is missing");
  ASSIGN_OR_RETURN(checkpoint::Reader opened, checkpoint::Reader::Open(path, options_.owner));
  const auto reader = std::make_shared<const checkpoint::Reader>(std::move(opened));
  if (reader->manifest().version != version) return Error(kCorrupt, "it holds another step");
  RETURN_IF_ERROR(reader->Verify(on_progress));
  const auto check = [&registry, anyway = options_.resume_anyway](heal::Snapshot& manifest) {
    return CheckFits(registry, manifest, anyway);
  };
  const auto read = [=](const auto& targets) { return reader->Into(targets, on_progress); };
  progress.Clear();
  return std::make_unique<heal::Restoration>(
      registry, heal::Restoration::Origin{reader->manifest(), check, read, options_.timeout},
      progress);
}

}  // namespace stayline
