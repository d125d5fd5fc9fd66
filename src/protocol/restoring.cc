#include "protocol/restoring.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::protocol {
namespace {

using Stage = action::Restore::Stage;

// More sources than this would not fill a joiner's link any better.
constexpr size_t kMaxSources = 8;

// For the disk, while members that could train are waiting.
constexpr absl::Duration kJoinersPatience = absl::Seconds(2);

// The holders that come after the joiner, so that several joiners spread out over many holders.
std::vector<Rank> SourcesFor(const QuorumSlot& joiner) {
  const std::vector<Member>& members = joiner.quorum->members;
  std::vector<Rank> sources;
  for (size_t i = 1; i < members.size() && sources.size() < kMaxSources; ++i) {
    const Rank rank(static_cast<int>((joiner.rank + i) % members.size()));
    if (members[rank].holds) sources.push_back(rank);
  }
  return sources;
}

}  // namespace

void Restoring::Restore(Stage stage, bool copy_first, const Then<absl::Status>& then) {
  if (stage == Stage::kCopy && !copy_first) stage = Stage::kOverwrite;
  if (stage == Stage::kOverwrite) rules_.BeginOverwrite();
  sequence_.Run(action::Restore{stage}, [=, this](const result::Done& done) {
    if (done.status.ok() && stage != Stage::kLoad) {
      return Restore(static_cast<Stage>(static_cast<int>(stage) + 1), copy_first, then);
    }
    sequence_.Do(action::Release{});
    then(done.status);
  });
}

void Restoring::Heal(const Then<absl::Status>& then) {
  const std::vector<Rank> sources = SourcesFor(*rules_.slot());
  const std::optional<Version> before = rules_.version();
  const absl::Time start = sequence_.now();
  sequence_.Run(action::OpenPeers{sources}, [=, this](const result::Done& opened) {
    if (!opened.status.ok()) return then(opened.status);
    Restore(Stage::kCheck, rules_.MustStage(), [=, this](const absl::Status& restored) {
      if (restored.ok()) OnHealed(before, sources, opened.bytes, sequence_.now() - start);
      then(restored);
    });
  });
}

void Restoring::OnHealed(const std::optional<Version>& before, const std::vector<Rank>& sources,
                         uint64_t bytes, absl::Duration time) {
  rules_.Healed();
  timing_.OnHealed(rules_.version()->step, time);
  origin_ = Origin::kPeers;
  const Quorum& quorum = *rules_.slot()->quorum;
  if (before.has_value() && before->step == quorum.version.step &&
      before->committed_by.counter > 0) {
    sequence_.Do(action::Record{
        EventIn(
            quorum, Event::Kind::kRollback,
            rules_.name().text + " drops its last step, and takes the one that the others made"),
        true});
  }
  std::vector<std::string> names;
  for (const Rank source : sources) names.push_back(quorum.members[source].name.text);
  const double megabytes = static_cast<double>(bytes) / 1e6;
  const double seconds = absl::ToDoubleSeconds(time);
  const std::string text = absl::StrFormat(
      "joined at step %d, with the state of %s: %.3f MB in %.1f ms, %.0f MB/s",
      quorum.version.step.value(), JoinNames(names), megabytes, seconds * 1e3, megabytes / seconds);
  Event event = EventIn(quorum, Event::Kind::kHeal, text);
  event.peers = JoinNames(names);
  sequence_.Do(action::Record{event, true});
}

void Restoring::LookForNewer(const Then<absl::StatusOr<bool>>& then) {
  // Survivors stay off the disk after an ordinary failure. A joiner always looks, for the others
  // may be stragglers, and a new lighthouse does not know how far the job had come.
  const Quorum& quorum = *rules_.slot()->quorum;
  const Step step = quorum.version.step;
  const bool goes_on = quorum.version.committed_by.counter > 0 && quorum.lost_step <= step;
  if (goes_on && rules_.slot()->self().holds) return then(false);
  const action::ListCheckpoints list = {goes_on ? kJoinersPatience : absl::InfiniteDuration()};
  sequence_.Run(list, [=, this](const result::Checkpoints& found) {
    found.status.ok() ? then(Newest(found, step).has_value()) : then(found.status);
  });
}

void Restoring::ResumeWithNoQuorum(const Then<absl::StatusOr<bool>>& then) {
  Resume(std::make_shared<Quorum>(), [then](const absl::StatusOr<bool>& resumed) {
    then(resumed.status().code() == kCorrupt ? false : resumed);  // Peers may yet heal it.
  });
}

void Restoring::Resume(std::shared_ptr<const Quorum> quorum, Then<absl::StatusOr<bool>> then) {
  quorum_ = std::move(quorum);
  furthest_ = quorum_->lost_step;
  damage_ = absl::OkStatus();
  then_ = std::move(then);
  TryNextCheckpoint();
}

std::optional<Restoring::Candidate> Restoring::Newest(const result::Checkpoints& found,
                                                      Step step) const {
  std::optional<Candidate> newest;
  for (const Folder folder : {Folder::kMemory, Folder::kJob, Folder::kRun}) {
    for (const Version& version : found.In(folder)) {
      const Candidate next = {version, folder};
      if (version.step > step && !rejected_.contains(next) && next > newest) newest = next;
    }
  }
  return newest;
}

void Restoring::TryNextCheckpoint() {
  sequence_.Run(action::ListCheckpoints{}, [this](const result::Checkpoints& found) {
    if (!found.status.ok()) return Finish(found.status);
    const std::optional<Candidate> next = Newest(found, quorum_->version.step);
    if (!next.has_value()) return OnNoneLeft();
    furthest_ = std::max(furthest_, next->version.step);
    sequence_.Run(action::OpenCheckpoint{next->folder, next->version},
                  [this, next](const result::Done& opened) { OnOpened(*next, opened); });
  });
}

void Restoring::OnOpened(const Candidate& candidate, const result::Done& opened) {
  const absl::StatusCode code = opened.status.code();
  if (code == kAborted || code == kCorrupt) {
    sequence_.Log(LogLevel::kWarning, "a checkpoint is passed over: ", opened.status.message());
    if (code == kCorrupt) damage_.Update(opened.status);
    rejected_.insert(candidate);
    return TryNextCheckpoint();
  }
  // Anything else is a mistake in the set-up, which going back would hide.
  if (!opened.status.ok()) return Finish(Annotate(opened.status, "cannot resume"));
  Restore(Stage::kCheck, false, [this, candidate, path = opened.path](const absl::Status& loaded) {
    if (!loaded.ok()) return Finish(Annotate(loaded, "cannot resume from ", path));
    const Step step = candidate.version.step;
    rules_.LoadedCheckpoint(step, draw_nonce_());
    origin_ = Origin::kCheckpoint;
    if (candidate.folder != Folder::kMemory) {
      sequence_.Do(action::MarkCheckpoint{step, candidate.folder});
    }
    const Event event = {.kind = Event::Kind::kHeal,
                         .step = step,
                         .quorum = quorum_->id,
                         .reason = absl::StrCat("resumed from step ", step.value(), ": ", path),
                         .file = path};
    sequence_.Do(action::Record{event, true});
    ReportRollback(step);
    Finish(true);
  });
}

void Restoring::OnNoneLeft() {
  if (damage_.ok() || quorum_->version.step > 0) {
    ReportRollback(quorum_->version.step);
    return Finish(false);
  }
  rejected_.clear();
  Finish(Error(kCorrupt, "cannot resume, and no older checkpoint is whole: ", damage_.message(),
               "; to start over, move it away"));
}

void Restoring::ReportRollback(Step to) {
  // With no quorum, the replica is only getting some state from which to heal.
  if (furthest_ <= to || quorum_->members.empty()) return;
  const Event event = {
      .kind = Event::Kind::kRollback,
      .step = to,
      .quorum = quorum_->id,
      .reason = absl::StrCat("the job goes back from step ", furthest_.value(), " to step ",
                             to.value(), ", as no later checkpoint is whole")};
  sequence_.Do(action::Record{event, true});
}

void Restoring::Finish(const absl::StatusOr<bool>& resumed) {
  sequence_.Do(action::Release{});
  std::exchange(then_, nullptr)(resumed);
}

}  // namespace stayline::protocol
