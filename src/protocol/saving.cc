#include "protocol/saving.h"

#include <utility>

#include "base/status.h"

namespace stayline::protocol {
namespace {

using Write = Writing::Write;

constexpr Writing::Wait kNotAtAll = {.longest = absl::ZeroDuration(),
                                     .enough = WriteStage::kVerified};
// A named step waits for the save before its own. So a small state is saved at each such step,
// however short the steps are.
constexpr Writing::Wait kBriefly = {.longest = absl::Milliseconds(100),
                                    .enough = WriteStage::kVerified};
constexpr Writing::Wait kUnlessStalled = {.patience = Writing::kStalledAfter};

}  // namespace

void Saving::SetPlaces(std::vector<Folder> folders, uint32_t store) {
  folders_ = std::move(folders);
  store_ = store;
}

void Saving::AdoptJobFolder() {
  const std::string& path = membership_.quorum().checkpoints.folder;
  if (has_job_folder() || path.empty()) return;
  folders_.insert(folders_.begin(), Folder::kJob);
  sequence_.Do(action::UseJobFolder{path});
  sequence_.Log(LogLevel::kInfo, rules_.name().text, " takes the job's checkpoint folder, ", path);
}

void Saving::BeforeStep(const StepInfo& step, const Then<absl::Status>& then) {
  const Quorum& quorum = membership_.quorum();
  const bool first = std::exchange(scheduled_for_, quorum.id) != quorum.id;
  const bool sole_holder = quorum.members.size() == 1 || (first && quorum.has_sole_holder());
  if (first) {
    schedule_.OnQuorum(rules_.checkpoints(), quorum.save_step,
                       membership_.TakeLostPeer() && sole_holder, sequence_.wall_clock());
  }
  const bool leads = rules_.slot()->leads();
  schedule_.OnStep({step.number, leads, rules_.snapshots().somebody_saves}, sequence_.wall_clock());
  if (!has_place() || !is_new_work()) schedule_.Cancel();
  if (!has_folder()) schedule_.set_due(false);

  const bool trial = step.trial.has_value();
  if (writing_.current() == nullptr) return BeginStep(sole_holder, trial, then);
  FollowWrite(WantsCheckpoint() && schedule_.IsNamed(step.number) ? kBriefly : kNotAtAll,
              [=, this](const auto& /*over*/) { BeginStep(sole_holder, trial, then); });
}

void Saving::BeginStep(bool sole_holder, bool trial, const Then<absl::Status>& then) {
  if (!rules_.slot()->leads()) next_folder_ = 0;
  // Nobody can audit a sole holder.
  if (schedule_.at_risk() && (rules_.audited() || sole_holder)) return SaveAtRisk(then);
  trial || !is_new_work() ? then(absl::OkStatus()) : BeginStepSnapshot(then);
}

bool Saving::WantsCheckpoint() const {
  return rules_.slot()->leads() && has_folder() &&
         (schedule_.due() || schedule_.IsNamed(rules_.version()->step)) &&
         !IsSavedOrUnderWay(folders_[0]);
}

void Saving::BeginStepSnapshot(const Then<absl::Status>& then) {
  const bool named = schedule_.IsNamed(rules_.version()->step);
  bool for_disk = WantsCheckpoint();
  const Quorum& quorum = membership_.quorum();
  const SnapshotPlan& plan = rules_.snapshots();
  const bool alone = quorum.members.size() == 1;
  if (const Write* earlier = writing_.current(); for_disk && earlier != nullptr) {
    for_disk = false;
    if (!std::exchange(reported_skip_, true)) {
      sequence_.Log(LogLevel::kWarning, "the disk does not keep up with the checkpoints: step ",
                    earlier->version.step.value(), " is still being saved at step ",
                    rules_.version()->step.value(),
                    ", so some are left out; save less often, or to a faster disk");
    }
  }
  const bool needed = named || plan.wish == SnapshotWish::kNeeded || (for_disk && alone);
  if (!needed && plan.wish != SnapshotWish::kWanted) return then(absl::OkStatus());
  action::BeginSnapshot snapshot =
      SnapshotFor(for_disk && needed ? std::optional(folders_[next_folder_]) : std::nullopt);
  snapshot.hashes = !alone;
  const bool planned = plan.quorum == quorum.id && plan.place.has_value();
  snapshot.to_memory = rules_.slot()->leads() || (planned && store_ != 0);
  if (planned && needed && has_job_folder() && snapshot.to_folder != Folder::kRun &&
      writing_.current() == nullptr) {
    snapshot.part = *plan.place;
    snapshot.parts = plan.copiers;
  }
  snapshot.at_once = changes_in_steps_;
  snapshot.optional = !needed;
  BeginSnapshot(snapshot, [then](const result::Snapshot& begun) { then(begun.status); });
}

void Saving::AwaitSnapshot(const Then<>& then) {
  sequence_.Run(action::AwaitSnapshot{Writing::kStalledAfter},
                [this, then](const result::Digest& read) {
                  digest_ = read.digest;
                  if (!read.status.ok()) RejectSnapshot(read.status.message());
                  then();
                });
}

void Saving::AddTo(Evidence& evidence) const {
  const Write* write = writing_.current();
  evidence.saves_next =
      has_place() && rules_.slot()->leads() && schedule_.AtRiskAfter(rules_.version()->step);
  SnapshotVote& vote = evidence.snapshot;
  vote.digest = snapshot_.has_value() ? digest_ : 0;
  vote.store = store_;
  vote.for_disk = snapshot_.has_value() && snapshot_->to_folder.has_value();
  vote.saving = schedule_.due() || (write != nullptr && write->stage < WriteStage::kPublished);
  if (schedule_.due() && write == nullptr) vote.wish = SnapshotWish::kNeeded;
}

void Saving::AfterVote(const Verdict& verdict) {
  if (!snapshot_.has_value() || !verdict.outcome.committed) return DropSnapshot();
  // The audit has found the states equal, so they were not as they are now while they were read.
  if (verdict.snapshots_differ) return RejectSnapshot("the replicas' snapshots differ");
  verdict.snapshots_agree || verdict.audited ? KeepSnapshot() : DropSnapshot();
}

void Saving::RejectSnapshot(absl::string_view why) {
  sequence_.Log(LogLevel::kInfo, rules_.name().text, " drops its snapshot of step ",
                snapshot_->version.step.value(), ", as ", why,
                "; from now on it takes each before the step begins");
  changes_in_steps_ = true;
  if (snapshot_->to_folder.has_value()) schedule_.set_due(true);
  DropSnapshot();
}

void Saving::SaveAsSurvivor(bool whole, bool samples_suspect, const Then<absl::Status>& then) {
  if (!has_place() || !is_new_work() ||
      !(samples_suspect || schedule_.AllowsSurvivor(sequence_.wall_clock()))) {
    return then(absl::OkStatus());
  }
  if (whole) return SaveAtRisk(then);
  then(Error(kAborted, "the last replica saves the state before it takes the others' samples"));
}

// Once the launcher has the state, nothing that ends this process can lose it.
void Saving::SaveAtRisk(const Then<absl::Status>& then) {
  const auto finish = [this, then, start = sequence_.now()](const absl::Status& captured) {
    schedule_.OnSecured(sequence_.now() - start, sequence_.wall_clock());
    then(captured);
  };
  const auto to_disk = [this, finish] {
    SaveAndWait(kUnlessStalled, [finish](const Outcome& outcome) { finish(outcome.captured); });
  };
  DropSnapshot();
  if (store_ == 0) return to_disk();
  if (IsSavedOrUnderWay(Folder::kMemory)) return finish(absl::OkStatus());
  const bool writes =
      has_folder() && writing_.current() == nullptr && !IsSavedOrUnderWay(folders_[0]);
  action::BeginSnapshot snapshot = SnapshotFor(writes ? std::optional(folders_[0]) : std::nullopt);
  snapshot.to_memory = true;
  TakeSnapshot(snapshot, Writing::kStalledAfter, [=, this](const result::Snapshot& taken) {
    if (!taken.status.ok()) return finish(taken.status);
    if (!taken.in_memory) return to_disk();
    saved_[Folder::kMemory] = snapshot.version;
    finish(absl::OkStatus());
  });
}

void Saving::SaveAndWait(const Writing::Wait& wait, Then<Outcome> then) {
  wait_ = wait;
  then_ = std::move(then);
  outcome_ = {};
  DropSnapshot();
  // This save is going to prune, so an earlier one need not read the older checkpoints through.
  Writing::Wait earlier = wait_;
  if (writing_.current() != nullptr && writing_.current()->version != rules_.version()) {
    earlier.enough = WriteStage::kPublished;
  }
  FollowWrite(earlier, [this](const auto& /*over*/) { TryFolder(0); });
}

void Saving::TryFolder(size_t index) {
  if (index == folders_.size()) return Finish(outcome_.anywhere);
  if (writing_.current() != nullptr) return Finish(Error(kDeadline, "the disk has stalled"));
  const Folder folder = folders_[index];
  if (is_new_work()) return IsSavedOrUnderWay(folder) ? Finish(absl::OkStatus()) : WriteTo(index);
  // It may have come from this very folder.
  sequence_.Run(action::ListCheckpoints{}, [=, this](const result::Checkpoints& found) {
    const Step step = rules_.version()->step;
    const bool there = std::ranges::count(found.In(folder), step, &Version::step) > 0;
    there ? Finish(absl::OkStatus()) : WriteTo(index);
  });
}

void Saving::WriteTo(size_t index) {
  const auto on_written = [this, index](const std::optional<Write>& write) {
    if (!write.has_value()) return TryFolder(index);
    if (write->status.ok()) return Finish(absl::OkStatus());
    if (write->folder == Folder::kJob) outcome_.as_asked = write->status;
    outcome_.anywhere.Update(write->status);
    TryFolder(index + 1);
  };
  action::BeginSnapshot snapshot = SnapshotFor(folders_[index]);
  snapshot.streams = true;
  TakeSnapshot(snapshot, wait_.patience, [this, on_written](const result::Snapshot& taken) {
    if (taken.status.ok()) return FollowWrite(wait_, on_written);
    outcome_.captured = outcome_.as_asked = taken.status;
    Finish(taken.status);
  });
}

void Saving::Finish(const absl::Status& anywhere) {
  outcome_.anywhere = anywhere;
  if (anywhere.ok() && has_folder()) {
    schedule_.set_due(false);
    next_folder_ = 0;
  }
  std::exchange(then_, nullptr)(std::exchange(outcome_, {}));
}

void Saving::SaveAside(const std::string& why, const Then<absl::Status>& then) {
  const auto on_written = [this, why, then](const std::optional<Write>& write) {
    if (write->status.ok()) {
      sequence_.Log(LogLevel::kWarning, rules_.name().text,
                    " may have other weights swapped in, as ", why,
                    "; if it has not, resume with --checkpoint_dir ",
                    write->path.substr(0, write->path.rfind('/')));
    }
    then(write->status);
  };
  FollowWrite({}, [=, this](const auto& /*earlier*/) {
    action::BeginSnapshot snapshot = SnapshotFor(Folder::kAside);
    snapshot.streams = true;
    TakeSnapshot(snapshot, absl::InfiniteDuration(), [=, this](const result::Snapshot& taken) {
      taken.status.ok() ? writing_.Advance({}, on_written) : then(taken.status);
    });
  });
}

void Saving::CompleteWrite(const Then<>& then) {
  DropSnapshot();
  FollowWrite(kUnlessStalled, [this, then](const auto& /*over*/) {
    if (writing_.current() != nullptr) writing_.Cancel();
    then();
  });
}

bool Saving::IsSavedOrUnderWay(Folder folder) const {
  const auto saved = saved_.find(folder);
  return saved != saved_.end() && saved->second == rules_.version();
}

action::BeginSnapshot Saving::SnapshotFor(std::optional<Folder> folder) const {
  return {.version = *rules_.version(),
          .to_folder = folder,
          .older_kept = folder == Folder::kJob ? rules_.checkpoints().keep - 1 : 0};
}

void Saving::BeginSnapshot(const action::BeginSnapshot& snapshot,
                           const Then<result::Snapshot>& then) {
  sequence_.Run(snapshot, [=, this](const result::Snapshot& begun) {
    snapshot_ = snapshot;
    if (snapshot.to_folder.has_value()) writing_.OnBegun(snapshot);
    if (!begun.status.ok() || !begun.begun) DropSnapshot();
    then(begun);
  });
}

void Saving::KeepSnapshot() {
  sequence_.Do(action::KeepSnapshot{});
  const action::BeginSnapshot kept = *std::exchange(snapshot_, std::nullopt);
  if (!kept.to_folder.has_value()) return;
  writing_.Confirm();
  saved_[*kept.to_folder] = kept.version;
  schedule_.set_due(false);
}

void Saving::DropSnapshot() {
  if (!snapshot_.has_value()) return;
  sequence_.Do(action::Release{});
  if (std::exchange(snapshot_, std::nullopt)->to_folder.has_value()) writing_.Cancel();
}

void Saving::TakeSnapshot(const action::BeginSnapshot& snapshot, absl::Duration patience,
                          const Then<result::Snapshot>& then) {
  BeginSnapshot(snapshot, [=, this](const result::Snapshot& begun) {
    if (!begun.status.ok()) return then(begun);
    const action::AwaitSnapshot await = {std::min(patience, writing_.timeout())};
    sequence_.Run(await, [=, this](const result::Digest& read) {
      read.status.ok() ? KeepSnapshot() : DropSnapshot();
      then(read.status.ok() ? begun : result::Snapshot{read.status});
    });
  });
}

void Saving::FollowWrite(const Writing::Wait& wait, const Then<std::optional<Write>>& then) {
  if (writing_.current() == nullptr) return then(std::nullopt);
  writing_.Advance(wait, [this, then](const std::optional<Write>& write) {
    if (!write.has_value()) return then(write);
    schedule_.OnWritten(write->busy, sequence_.wall_clock());
    next_folder_ = 0;
    if (!write->status.ok()) {
      sequence_.Log(LogLevel::kWarning,
                    "no checkpoint was saved, and earlier ones stay: ", write->status.message());
      saved_.erase(write->folder);
      // The snapshot is gone, so the next folder gets a new one.
      if (write->folder != folders_.back()) {
        next_folder_ = 1;
        schedule_.set_due(true);
      }
    }
    then(write);
  });
}

}  // namespace stayline::protocol
