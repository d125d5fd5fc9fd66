#include "manager/checkpoint_loader.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "heal/staging.h"

namespace stayline {

using protocol::MemberRules;

CheckpointLoader::CheckpointLoader(bool resume_anyway, Equipment& equipment, Council& council)
    : resume_anyway_(resume_anyway),
      equipment_(equipment),
      council_(council),
      on_progress_([&council] { council.shards().NoteProgress(); }) {}

absl::StatusOr<bool> CheckpointLoader::HasNewerThan(const protocol::QuorumSlot& slot) {
  // Survivors stay off the disk after an ordinary failure. A joiner always looks, for the others
  // may be stragglers, and a new lighthouse does not know how far the job had come.
  const protocol::Quorum& quorum = *slot.quorum;
  const bool goes_on = slot.self().holds && quorum.version.committed_by.counter > 0 &&
                       quorum.lost_step <= quorum.version.step;
  if (goes_on) return false;
  ASSIGN_OR_RETURN(const std::optional<Found> newest, Candidate(quorum.version.step));
  return newest.has_value();
}

absl::StatusOr<std::optional<CheckpointLoader::Found>> CheckpointLoader::Candidate(Step step) {
  const shards::Note note = council_.shards().Settle("look for a checkpoint", {}, [&](auto) {
    std::optional<Found> newest;
    for (const checkpoint::Folder* folder : equipment_.folders()) {
      const bool of_job = equipment_.job_folder.has_value() && folder == &*equipment_.job_folder;
      const absl::StatusOr<std::vector<Version>> versions = folder->List();
      if (of_job && !versions.ok()) return shards::Note{versions.status()};
      for (const Version& version : versions.value_or(std::vector<Version>())) {
        const Found found = {version, of_job};
        if (version.step > step && !rejected_.contains(found) && found > newest) newest = found;
      }
    }
    return shards::Note{.data = newest.has_value() ? shards::Pack<Found>({&*newest, 1}) : ""};
  });
  RETURN_IF_ERROR(note.status);
  const std::vector<Found> found = shards::Unpack<Found>(note.data);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

const checkpoint::Folder& CheckpointLoader::FolderOf(const Found& found) const {
  return found.in_job_folder != 0 ? *equipment_.job_folder : *equipment_.run_folder;
}

absl::StatusOr<bool> CheckpointLoader::Resume(const protocol::Quorum& quorum) {
  absl::Status damage;
  Step furthest = quorum.lost_step;
  for (;;) {
    ASSIGN_OR_RETURN(const std::optional<Found> found, Candidate(quorum.version.step));
    if (!found.has_value()) break;
    furthest = std::max(furthest, found->version.step);
    const checkpoint::Folder& folder = FolderOf(*found);
    const std::string path = folder.PathOf(found->version);
    std::optional<checkpoint::Reader> reader;
    const auto check = [&]() -> absl::Status {
      if (access(path.c_str(), F_OK) != 0 && errno == ENOENT)
        return Error(kAborted, "it is missing");
      ASSIGN_OR_RETURN(reader, checkpoint::Reader::Open(path, folder.owner()));
      if (reader->manifest().version != found->version) {
        return Error(kCorrupt, "it holds another step");
      }
      return reader->Verify(on_progress_);
    };
    const absl::Status whole =
        council_.shards().Agree("check a checkpoint", Annotate(check(), path));
    if (whole.ok()) {
      RETURN_IF_ERROR(Annotate(Load(*reader), "cannot resume from ", path));
      ReportResume(quorum, *found);
      ReportRollback(quorum, furthest, found->version.step);
      return true;
    }
    // Anything but a missing or damaged file is a mistake in the set-up, which going back would
    // hide.
    if (whole.code() != kAborted && whole.code() != kCorrupt) {
      return Annotate(whole, "cannot resume");
    }
    if (council_.shards().leads()) LogWarning("a checkpoint is passed over: ", whole.message());
    if (whole.code() == kCorrupt) damage.Update(whole);
    rejected_.insert(*found);
  }
  if (damage.ok() || quorum.version.step > 0) {
    ReportRollback(quorum, furthest, quorum.version.step);
    return false;
  }
  rejected_.clear();
  return Error(kCorrupt, "cannot resume, and no older checkpoint is whole: ", damage.message(),
               "; to start over, move it away");
}

absl::StatusOr<bool> CheckpointLoader::ResumeIfStateless() {
  // A damaged replica knows that its peers hold a sound state.
  const auto stateless = [](MemberRules& rules) { return !rules.version() && !rules.damaged(); };
  if (!council_.Whether("see if it has a state", stateless)) return false;
  const absl::StatusOr<bool> loaded = Resume({});
  return loaded.status().code() == kCorrupt ? false : loaded;  // Peers may yet heal it.
}

absl::Status CheckpointLoader::Load(const checkpoint::Reader& reader) {
  const heal::Registry& registry = equipment_.registry;
  heal::Snapshot manifest = reader.manifest();
  const auto together = [this](absl::FunctionRef<absl::Status()> stage) {
    return council_.Together("load a checkpoint", std::nullopt, stage);
  };
  RETURN_IF_ERROR(together([&] { return CheckFits(manifest); }));
  council_.With([](MemberRules& rules) { rules.BeginOverwrite(); });
  const auto fill = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const heal::Snapshot own, registry.Allocate(manifest));
    RETURN_IF_ERROR(heal::AwaitStreams(own.Buffers(), equipment_.timeout, {}));
    return reader.Into(own.Buffers(), on_progress_);
  };
  RETURN_IF_ERROR(together(fill));
  RETURN_IF_ERROR(together([&] { return registry.Load(manifest); }));
  council_.With(
      [&](MemberRules& rules) { rules.LoadedCheckpoint(manifest.version.step, RandomNonce()); });
  return absl::OkStatus();
}

absl::Status CheckpointLoader::CheckFits(heal::Snapshot& manifest) const {
  const heal::Registry& registry = equipment_.registry;
  const ReplicaName source = {"the checkpoint"};
  absl::Status fit = registry.CheckFits(manifest, source);
  if (fit.code() != kRanksDisagree) return fit;
  registry.Adopt(manifest);
  if (!registry.CheckFits(manifest, source).ok()) {
    return Reword(fit, absl::StrCat(fit.message(), "; to start over, use another folder"));
  }
  if (resume_anyway_) {
    LogWarning("resuming anyway, and all that the checkpoint holds replaces this run's values: ",
               fit.message());
    return absl::OkStatus();
  }
  return Reword(
      fit, absl::StrCat(fit.message(), "; to start over, use another folder; to resume ",
                        "on purpose, with all that the checkpoint holds in place of this ",
                        "run's values, add --resume_anyway or set ", kResumeAnywayVariable, "=1"));
}

void CheckpointLoader::ReportResume(const protocol::Quorum& quorum, const Found& loaded) {
  const Step step = loaded.version.step;
  if (council_.shards().leads()) equipment_.page.SetSaved(step, FolderOf(loaded).path());
  equipment_.events.Tell({.kind = Event::Kind::kHeal,
                          .step = step,
                          .quorum = quorum.id,
                          .reason = absl::StrCat("resumed at step ", step.value(), " from ",
                                                 FolderOf(loaded).PathOf(loaded.version))});
}

void CheckpointLoader::ReportRollback(const protocol::Quorum& quorum, Step from, Step to) {
  // With no quorum, the replica is only getting some state from which to heal.
  if (from <= to || quorum.members.empty()) return;
  equipment_.events.Tell(
      {.kind = Event::Kind::kRollback,
       .step = to,
       .quorum = quorum.id,
       .reason = absl::StrCat("the job goes back from step ", from.value(), " to step ", to.value(),
                              ", as no later checkpoint is whole")});
}

}  // namespace stayline
