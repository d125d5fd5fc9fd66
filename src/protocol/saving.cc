#include "protocol/saving.h"

#include <iterator>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"

#include "base/status.h"

namespace stayline::protocol {

void Saving::AdoptJobFolder() {
  const std::string& path = membership_.quorum().checkpoints.folder;
  if (has_job_folder() || path.empty()) return;
  folders_.insert(folders_.begin(), Folder::kJob);
  sequence_.Do(action::UseJobFolder{path});
  sequence_.Log(LogLevel::kInfo, rules_.name().text, " takes the job's checkpoint folder, ", path);
}

void Saving::SaveIfDue(Step step, const Then<absl::Status>& then) {
  if (!has_folder()) return then(absl::OkStatus());
  const Quorum& quorum = membership_.quorum();
  const bool first = std::exchange(scheduled_for_, quorum.id) != quorum.id;
  const bool sole_holder = quorum.members.size() == 1 || (first && quorum.has_sole_holder());
  if (first) {
    schedule_.OnQuorum(rules_.checkpoints(), quorum.save_step,
                       membership_.TakeLostPeer() && sole_holder, sequence_.wall_clock());
  }
  const bool leads = rules_.slot()->leads();
  const std::optional<Step> needed = schedule_.OnStep({step, leads}, sequence_.wall_clock());
  if (!leads) return then(absl::OkStatus());
  if (!needed.has_value()) return SaveIfSound(sole_holder, then);
  FindWhole(*needed, [=, this](bool found) {
    if (!found) schedule_.Request();
    SaveIfSound(sole_holder, then);
  });
}

// A file of shard 0's does not show that its siblings lived to publish theirs.
void Saving::FindWhole(Step from, const Then<bool>& then) {
  sequence_.Run(action::ListCheckpoints{}, [=, this](const result::Checkpoints& found) {
    const auto folder = std::ranges::find_if(folders_, [&](Folder one) {
      return !found.In(one).empty() && found.In(one).front().step >= from;
    });
    if (folder == folders_.end()) return then(false);
    sequence_.Run(action::OpenCheckpoint{*folder, found.In(*folder).front()},
                  [this, then](const result::Done& read) {
                    sequence_.Do(action::Release{});
                    then(read.status.ok());
                  });
  });
}

void Saving::SaveIfSound(bool sole_holder, const Then<absl::Status>& then) {
  // A first state, or one from a checkpoint, needs no saving.
  if (rules_.version()->committed_by.counter == 0) schedule_.Cancel();
  // Nobody can audit a sole holder.
  if (!schedule_.due() || !(rules_.audited() || sole_holder)) return then(absl::OkStatus());
  SaveOnSchedule(then);
}

void Saving::SaveAsSurvivor(bool whole, bool samples_suspect, const Then<absl::Status>& then) {
  if (!has_folder() || rules_.version()->committed_by.counter == 0 ||
      !(samples_suspect || schedule_.AllowsSurvivor(sequence_.wall_clock()))) {
    return then(absl::OkStatus());
  }
  if (whole) return SaveOnSchedule(then);
  then(Error(kAborted, "the last replica saves the state before it takes the others' samples"));
}

void Saving::SaveOnSchedule(const Then<absl::Status>& then) {
  Save([this, then, start = sequence_.wall_clock()](const Outcome& outcome) {
    schedule_.OnSaved(start, sequence_.wall_clock());
    then(outcome.captured);
  });
}

void Saving::Save(Then<Outcome> then) {
  then_ = std::move(then);
  outcome_ = {};
  captured_ = false;
  TryFolder(0);
}

void Saving::TryFolder(size_t index) {
  if (index == folders_.size()) return Finish();
  const Folder folder = folders_[index];
  const Version version = *rules_.version();
  if (version.committed_by.counter > 0) {
    return saved_.contains(folder) && saved_[folder] == version ? OnSaved() : WriteTo(index);
  }
  // A version that no quorum has committed may have come from this very folder.
  sequence_.Run(action::ListCheckpoints{}, [=, this](const result::Checkpoints& found) {
    const bool there = std::ranges::count(found.In(folder), version.step, &Version::step) > 0;
    there ? OnSaved() : WriteTo(index);
  });
}

void Saving::WriteTo(size_t index) {
  if (!std::exchange(captured_, true)) {
    return sequence_.Run(action::Capture{*rules_.version()}, [this, index](const auto& captured) {
      if (captured.status.ok()) return WriteTo(index);
      outcome_ = {captured.status, captured.status, captured.status};
      Finish();
    });
  }
  const Folder folder = folders_[index];
  Write(folder, [=, this](const result::Done& written) {
    if (written.status.ok()) {
      saved_[folder] = *rules_.version();
      sequence_.Do(action::MarkCheckpoint{rules_.version()->step, folder});
      return OnSaved();
    }
    sequence_.Log(LogLevel::kWarning,
                  "no checkpoint was saved, and earlier ones stay: ", written.status.message());
    if (folder == Folder::kJob) outcome_.as_asked = written.status;
    outcome_.anywhere.Update(written.status);
    TryFolder(index + 1);
  });
}

void Saving::OnSaved() {
  outcome_.anywhere = absl::OkStatus();
  Finish();
}

void Saving::Finish() {
  sequence_.Do(action::Release{});
  std::exchange(then_, nullptr)(std::exchange(outcome_, {}));
}

void Saving::SaveAside(const std::string& why, const Then<absl::Status>& then) {
  const auto finish = [this, why, then](const result::Done& done) {
    sequence_.Do(action::Release{});
    if (done.status.ok()) {
      sequence_.Log(LogLevel::kWarning, rules_.name().text,
                    " may have other weights swapped in, as ", why,
                    "; if it has not, resume with --checkpoint_dir ",
                    done.path.substr(0, done.path.rfind('/')));
    }
    then(done.status);
  };
  sequence_.Run(action::Capture{*rules_.version()}, [this, finish](const result::Done& captured) {
    captured.status.ok() ? Write(Folder::kAside, finish) : finish(captured);
  });
}

// No shard publishes its file before all have written theirs, and none prunes before all have
// published. So whenever one dies, the newest complete checkpoint stays complete.
void Saving::Write(Folder folder, const Then<result::Done>& then) {
  const auto on_published = [=, this, start = sequence_.now()](const result::Done& published) {
    if (!published.status.ok()) return then(published);
    Prune(folder, [=, this] {
      const Version& version = *rules_.version();
      const Event event = {
          .kind = Event::Kind::kCheckpoint,
          .step = version.step,
          .quorum = version.committed_by,
          .reason =
              absl::StrFormat("saved step %d to %s in %.1f ms", version.step.value(),
                              published.path, absl::ToDoubleMilliseconds(sequence_.now() - start))};
      sequence_.Do(action::Record{event, true});
      then(published);
    });
  };
  sequence_.Run(action::WriteDraft{folder}, [=, this](const result::Done& written) {
    written.status.ok() ? sequence_.Run(action::PublishDraft{}, on_published) : then(written);
  });
}

void Saving::Prune(Folder folder, const Then<>& then) {
  const Version latest = *rules_.version();
  if (folder != Folder::kJob) return KeepWhole(folder, {}, 0, latest, then);
  sequence_.Run(action::ListCheckpoints{}, [=, this](const result::Checkpoints& found) {
    std::vector<Version> older;
    std::ranges::copy_if(found.In(folder), std::back_inserter(older),
                         [&](const Version& version) { return version < latest; });
    const int keep = rules_.checkpoints().keep;
    std::ssize(older) < keep ? then() : KeepWhole(folder, std::move(older), keep - 1, latest, then);
  });
}

// An older checkpoint counts only once all shards have read it through.
void Saving::KeepWhole(Folder folder, std::vector<Version> older, int keep,
                       const Version& oldest_kept, const Then<>& then) {
  if (keep == 0 || older.empty()) {
    sequence_.Do(action::RemoveBefore{folder, oldest_kept});
    return then();
  }
  const Version next = older.front();
  older.erase(older.begin());
  sequence_.Run(action::OpenCheckpoint{folder, next}, [=, this](const result::Done& read) {
    KeepWhole(folder, older, keep - (read.status.ok() ? 1 : 0), next, then);
  });
}

}  // namespace stayline::protocol
