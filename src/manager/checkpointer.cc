#include "manager/checkpointer.h"

#include <unistd.h>

#include <cerrno>
#include <functional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "heal/staging.h"

namespace stayline {
namespace {

using protocol::MemberRules;

int64_t PeriodNow(absl::Duration every) { return (absl::Now() - absl::UnixEpoch()) / every; }

// No quorum has committed a first state, or one that has just come from a checkpoint. Neither needs
// saving.
bool IsFresh(const Version& version) { return version.committed_by.counter == 0; }

}  // namespace

Checkpointer::Checkpointer(CheckpointOptions options, Equipment& equipment, Council& council)
    : options_(std::move(options)),
      equipment_(equipment),
      council_(council),
      on_progress_([&council] { council.crew().NoteProgress(); }),
      period_(PeriodNow(*options_.every)) {}

absl::Status Checkpointer::SaveIfDue(const StepInfo& step) {
  if (!equipment_.folder.has_value()) return absl::OkStatus();
  // A program resumes at the top of its loop, and may yet act on a read-only step's result.
  if (step.read_only) {
    saved_.reset();
    return absl::OkStatus();
  }
  const int64_t period = PeriodNow(*options_.every);
  // A save that failed is not repeated with each attempt at its step.
  const bool retry = step.is_leader && std::exchange(last_led_, step.number) == step.number;
  const bool due = std::exchange(period_, period) != period || (IsMultiple(step.number) && !retry);
  if (!step.is_leader) {
    if (due || std::exchange(owed_, false)) left_to_leader_ = step.number;
    if (left_to_leader_.has_value() && step.number > *left_to_leader_ + 1) left_to_leader_.reset();
    return absl::OkStatus();
  }
  // An earlier leader may have died, or turned out to be damaged, before it had saved.
  const std::optional<Step> left = std::exchange(left_to_leader_, std::nullopt);
  owed_ |= due || (left.has_value() && !HasFrom(*left));
  const auto may_save = [&](MemberRules& rules) {
    return owed_ && (step.members.size() == 1 || rules.audited() || IsFresh(*rules.version()));
  };
  if (!council_.Whether("see if a checkpoint is due", may_save)) return absl::OkStatus();
  owed_ = false;
  absl::Status status = SaveOrWarn();
  period_ = PeriodNow(*options_.every);  // So that a slow disk leaves some time for training.
  return status;
}

bool Checkpointer::SavesAfter(const StepInfo& step) const {
  return equipment_.folder.has_value() && step.is_leader && (owed_ || IsMultiple(step.number + 1));
}

bool Checkpointer::IsMultiple(int64_t step) const {
  return options_.steps > 0 && step % options_.steps == 0;
}

bool Checkpointer::HasFrom(Step step) const {
  const std::vector<Version> versions = equipment_.folder->List().value_or(std::vector<Version>());
  return !versions.empty() && versions.front().step >= step;
}

absl::Status Checkpointer::SaveAtFinish(const StepInfo& step) {
  return equipment_.folder.has_value() && step.is_leader ? SaveOrWarn() : absl::OkStatus();
}

absl::Status Checkpointer::SaveBeforeLeaving() {
  if (!equipment_.folder.has_value() ||
      !council_.Whether("see if it must save", std::mem_fn(&MemberRules::must_save))) {
    return absl::OkStatus();
  }
  absl::Status failure;
  RETURN_IF_ERROR(Save(failure));
  return Annotate(failure, "this replica leaves, but could not save the job's state");
}

absl::Status Checkpointer::SaveOrWarn() {
  absl::Status failure;
  RETURN_IF_ERROR(Save(failure));
  if (!failure.ok() && council_.crew().leads()) {
    LogWarning("no checkpoint was saved, and earlier ones stay: ", failure.message());
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Save(absl::Status& failure) {
  const Version version = council_.With([](MemberRules& rules) { return *rules.version(); });
  if (IsFresh(version) || version == saved_) return absl::OkStatus();
  const absl::Time start = SteadyNow();
  heal::Snapshot snapshot;
  RETURN_IF_ERROR(council_.Together("describe its state", std::nullopt, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(snapshot, equipment_.registry.Capture(version, equipment_.timeout));
    return absl::OkStatus();
  }));

  // No shard publishes its file before all have written theirs, and none prunes before all have
  // published. So whenever one dies, the newest complete checkpoint stays complete.
  const checkpoint::Folder& folder = *equipment_.folder;
  const std::string path = folder.PathOf(version);
  const std::string draft = folder.DraftPath(version);
  const absl::Cleanup remove_draft = [&draft] { unlink(draft.c_str()); };
  folder.RemoveDrafts(version);  // First, for this one may need their room.
  crew::Crew& crew = council_.crew();
  failure = crew.Agree("write a checkpoint",
                       Annotate(Write(draft, folder.owner(), snapshot, on_progress_), path));
  if (failure.ok())
    failure = crew.Agree("publish it", Annotate(folder.Publish(draft, version), path));
  if (!failure.ok()) return absl::OkStatus();
  folder.Prune(version, options_.keep);
  saved_ = version;
  equipment_.events.Tell(
      {.kind = Event::Kind::kCheckpoint,
       .step = version.step,
       .quorum = version.committed_by,
       .reason = absl::StrFormat("saved step %d to %s in %.1f ms", version.step.value(), path,
                                 absl::ToDoubleMilliseconds(SteadyNow() - start))});
  return absl::OkStatus();
}

absl::StatusOr<bool> Checkpointer::HasNewerThan(const protocol::Seat& seat) {
  // Survivors stay off the disk after an ordinary failure. A joiner always looks, for the others
  // may be stragglers, and a new lighthouse does not know how far the job had come.
  const protocol::Quorum& quorum = *seat.quorum;
  const bool goes_on = seat.self().holds && quorum.version.committed_by.counter > 0 &&
                       quorum.lost_step <= quorum.version.step;
  if (!equipment_.folder.has_value() || goes_on) return false;
  ASSIGN_OR_RETURN(const std::optional<Version> newest, Candidate(quorum.version.step));
  return newest.has_value();
}

absl::StatusOr<std::optional<Version>> Checkpointer::Candidate(Step step) {
  const crew::Note note = council_.crew().Settle("look for a checkpoint", {}, [&](auto) {
    const absl::StatusOr<std::vector<Version>> versions = equipment_.folder->List();
    for (const Version& version : versions.value_or(std::vector<Version>())) {
      if (version.step <= step || rejected_.contains(version)) continue;
      return crew::Note{.data = crew::Pack<Version>({&version, 1})};
    }
    return crew::Note{versions.status()};
  });
  RETURN_IF_ERROR(note.status);
  const std::vector<Version> found = crew::Unpack<Version>(note.data);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

absl::StatusOr<bool> Checkpointer::Resume(const protocol::Quorum& quorum) {
  const checkpoint::Folder& folder = *equipment_.folder;
  absl::Status damage;
  for (;;) {
    ASSIGN_OR_RETURN(const std::optional<Version> version, Candidate(quorum.version.step));
    if (!version.has_value()) break;
    const std::string path = folder.PathOf(*version);
    std::optional<checkpoint::Reader> reader;
    const auto check = [&]() -> absl::Status {
      if (access(path.c_str(), F_OK) != 0 && errno == ENOENT)
        return Error(kAborted, "it is missing");
      ASSIGN_OR_RETURN(reader, checkpoint::Reader::Open(path, folder.owner()));
      if (reader->manifest().version != *version) return Error(kCorrupt, "it holds another step");
      return reader->Verify(on_progress_);
    };
    const absl::Status whole = council_.crew().Agree("check a checkpoint", Annotate(check(), path));
    if (whole.ok()) {
      RETURN_IF_ERROR(Annotate(Load(*reader), "cannot resume from ", path));
      Report(quorum, *version);
      return true;
    }
    // Anything but a missing or damaged file is a mistake in the set-up, which going back would
    // hide.
    if (whole.code() != kAborted && whole.code() != kCorrupt) {
      return Annotate(whole, "cannot resume");
    }
    if (council_.crew().leads()) LogWarning("a checkpoint is passed over: ", whole.message());
    if (whole.code() == kCorrupt) damage.Update(whole);
    rejected_.insert(*version);
  }
  if (damage.ok() || quorum.version.step > 0) return false;
  rejected_.clear();
  return Error(kCorrupt, "cannot resume, and no older checkpoint is whole: ", damage.message(),
               "; to start over, move it away");
}

absl::StatusOr<bool> Checkpointer::ResumeIfStateless() {
  // A damaged replica knows that its peers hold a sound state.
  const auto stateless = [](MemberRules& rules) { return !rules.version() && !rules.damaged(); };
  if (!equipment_.folder.has_value() || !council_.Whether("see if it has a state", stateless)) {
    return false;
  }
  const absl::StatusOr<bool> loaded = Resume({});
  return loaded.status().code() == kCorrupt ? false : loaded;  // Peers may yet heal it.
}

absl::Status Checkpointer::Load(const checkpoint::Reader& reader) {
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

absl::Status Checkpointer::CheckFits(heal::Snapshot& manifest) const {
  const heal::Registry& registry = equipment_.registry;
  const ReplicaName source = {"the checkpoint"};
  absl::Status fit = registry.CheckFits(manifest, source);
  if (fit.code() != kRanksDisagree) return fit;
  registry.Adopt(manifest);
  if (!registry.CheckFits(manifest, source).ok()) {
    return Reword(fit, absl::StrCat(fit.message(), "; to start over, use another folder"));
  }
  if (*options_.resume_anyway) {
    LogWarning("resuming anyway, and all that the checkpoint holds replaces this run's values: ",
               fit.message());
    return absl::OkStatus();
  }
  return Reword(
      fit, absl::StrCat(fit.message(), "; to start over, use another folder; to resume ",
                        "on purpose, with all that the checkpoint holds in place of this ",
                        "run's values, add --resume_anyway or set ", kResumeAnywayVariable, "=1"));
}

void Checkpointer::Report(const protocol::Quorum& quorum, const Version& loaded) {
  Event event = {.kind = Event::Kind::kHeal,
                 .step = loaded.step,
                 .quorum = quorum.id,
                 .reason = absl::StrCat("resumed at step ", loaded.step.value(), " from ",
                                        equipment_.folder->PathOf(loaded))};
  equipment_.events.Tell(event);
  if (quorum.lost_step <= loaded.step) return;
  event.kind = Event::Kind::kRollback;
  event.reason =
      absl::StrCat("the job had reached step ", quorum.lost_step.value(), " since that checkpoint");
  equipment_.events.Tell(event);
}

}  // namespace stayline
