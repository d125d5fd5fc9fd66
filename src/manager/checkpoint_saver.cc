#include "manager/checkpoint_saver.h"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"

#include "base/log.h"
#include "base/status.h"
#include "checkpoint/run_folder.h"

namespace stayline {
namespace {

using checkpoint::Folder;

std::vector<Version> VersionsIn(const Folder& folder) {
  return folder.List().value_or(std::vector<Version>());
}

bool Has(const Folder& folder, Step step) {
  return std::ranges::count(VersionsIn(folder), step, &Version::step) > 0;
}

}  // namespace

CheckpointSaver::CheckpointSaver(Equipment& equipment, Council& council)
    : equipment_(equipment),
      council_(council),
      on_progress_([&council] { council.shards().NoteProgress(); }) {}

bool CheckpointSaver::HasFrom(Step step) const {
  return std::ranges::any_of(equipment_.folders(), [step](const Folder* folder) {
    const std::vector<Version> versions = VersionsIn(*folder);
    return !versions.empty() && versions.front().step >= step;
  });
}

absl::StatusOr<CheckpointSaver::Result> CheckpointSaver::Save() {
  const auto [version, keep] = council_.With([](protocol::MemberRules& rules) {
    return std::pair(*rules.version(), rules.checkpoints().keep);
  });
  std::optional<heal::Snapshot> snapshot;
  Result result;
  for (const Folder* folder : equipment_.folders()) {
    const bool asked = equipment_.job_folder.has_value() && folder == &*equipment_.job_folder;
    // A version that no quorum has committed may have come from this very folder.
    const auto is_there = [&](auto&) {
      const auto last = saved_.find(folder);
      return version.committed_by.counter == 0 ? Has(*folder, version.step)
                                               : last != saved_.end() && last->second == version;
    };
    if (council_.Whether("see if it has saved", is_there)) return Result{result.as_asked};
    if (!snapshot.has_value()) {
      ASSIGN_OR_RETURN(snapshot, Capture());
    }
    const absl::Status written = Write(*folder, *snapshot, asked ? keep : 1);
    if (written.ok()) {
      saved_[folder] = version;
      if (council_.shards().leads()) equipment_.page.SetSaved(version.step, folder->path());
      return Result{result.as_asked};
    }
    if (council_.shards().leads()) {
      LogWarning("no checkpoint was saved, and earlier ones stay: ", written.message());
    }
    if (asked) result.as_asked = written;
    result.anywhere.Update(written);
  }
  return result;
}

absl::StatusOr<std::string> CheckpointSaver::SaveAside() {
  const Folder aside(equipment_.folders().at(0)->path() / checkpoint::kUnverified,
                     equipment_.owner);
  ASSIGN_OR_RETURN(const heal::Snapshot snapshot, Capture());
  RETURN_IF_ERROR(Write(aside, snapshot, 1));
  return aside.path().native();
}

absl::StatusOr<heal::Snapshot> CheckpointSaver::Capture() {
  const Version version =
      council_.With([](protocol::MemberRules& rules) { return *rules.version(); });
  heal::Snapshot snapshot;
  RETURN_IF_ERROR(council_.Together("describe its state", std::nullopt, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(snapshot, equipment_.registry.Capture(version, equipment_.timeout));
    return absl::OkStatus();
  }));
  return snapshot;
}

// No shard publishes its file before all have written theirs, and none prunes before all have
// published. So whenever one dies, the newest complete checkpoint stays complete.
absl::Status CheckpointSaver::Write(const Folder& folder, const heal::Snapshot& snapshot,
                                    int keep) {
  const absl::Time start = SteadyNow();
  const Version& version = snapshot.version;
  const std::string path = folder.PathOf(version);
  const std::string draft = folder.DraftPath(version);
  const absl::Cleanup remove_draft = [&draft] { unlink(draft.c_str()); };
  folder.RemoveDrafts(version);  // First, for this one may need their room.
  absl::Status written = folder.Prepare();
  if (written.ok()) {
    written = Annotate(checkpoint::Write(draft, folder.owner(), snapshot, on_progress_), path);
  }
  shards::ShardGroup& shards = council_.shards();
  RETURN_IF_ERROR(shards.Agree("write a checkpoint", written));
  RETURN_IF_ERROR(shards.Agree("publish it", Annotate(folder.Publish(draft, version), path)));
  Prune(folder, version, keep);
  equipment_.events.Tell(
      {.kind = Event::Kind::kCheckpoint,
       .step = version.step,
       .quorum = version.committed_by,
       .reason = absl::StrFormat("saved step %d to %s in %.1f ms", version.step.value(), path,
                                 absl::ToDoubleMilliseconds(SteadyNow() - start))});
  return absl::OkStatus();
}

// An older checkpoint counts towards `keep` only once all shards have read it through.
void CheckpointSaver::Prune(const Folder& folder, const Version& latest, int keep) {
  shards::ShardGroup& shards = council_.shards();
  const shards::Note listed = shards.Settle("prune its checkpoints", {}, [&](auto) {
    std::vector<Version> older = VersionsIn(folder);
    std::erase_if(older, [&](const Version& version) { return version >= latest; });
    return shards::Note{.data = shards::Pack<Version>(older)};
  });
  const std::vector<Version> older = shards::Unpack<Version>(listed.data);
  if (!listed.status.ok() || std::ssize(older) < keep) return;
  Version oldest_kept = latest;
  for (const Version& version : older) {
    if (keep == 1) break;
    const auto verify = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto reader,
                       checkpoint::Reader::Open(folder.PathOf(version), folder.owner()));
      return reader.Verify(on_progress_);
    };
    keep -= shards.Agree("check a checkpoint", verify()).ok() ? 1 : 0;
    oldest_kept = version;
  }
  folder.RemoveBefore(oldest_kept);
}

}  // namespace stayline
