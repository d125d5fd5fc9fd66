#include "cli/narrator.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "cli/console.h"
#include "cli/wording.h"

#include "base/clock.h"

namespace stayline::cli {
namespace {

// The survivors may notice a death before the launcher does, or after.
constexpr absl::Duration kTimeToExplain = absl::Seconds(2);
// Every change of the job's members is a short wait.
constexpr absl::Duration kLongWait = absl::Seconds(10);
// A program that fails leaves the job a moment before its process ends.
constexpr absl::Duration kLongAbsence = absl::Seconds(2);

// Why a replica whose process runs is not training, or nothing. `status` is null if the lighthouse
// does not list it.
std::string WhyAbsent(const Slot& slot, const wire::ReplicaStatus* status) {
  if (status == nullptr) {
    const bool trains = slot.has_trained() && slot.page->stage == StatusPage::Stage::kJoined;
    return trains && !slot.scaled_away ? "does not answer, so the others go on without it" : "";
  }
  if (status->state() == "late") return "has kept the others waiting, so they go on without it";
  return status->state() == "standby" ? "stands by: " + status->reason() : "";
}

}  // namespace

bool Narrator::Condition::Update(const std::string& now_text, absl::Duration patience) {
  if (text != now_text) *this = {now_text, SteadyNow()};
  return !text.empty() && SteadyNow() >= since + patience && !std::exchange(told, true);
}

Narrator::Narrator(const Slots& slots, int min_replicas, std::string run_folder)
    : slots_(slots), min_replicas_(min_replicas), run_folder_(std::move(run_folder)) {}

void Narrator::OnEvent(const Event& event) {
  using enum Event::Kind;
  if (event.kind == kInfo || event.kind == kWarning) OnLogLine(event);
  if (event.kind == kHeal) OnHeal(event);
  if (event.kind == kAbort) OnAbort(event);
  if (event.kind == kCheckpoint) OnCheckpoint(event);
  // These come with a warning, which explains the step's failure.
  if (event.kind == kNonFinite || event.kind == kDamage) latest_retried_ = event.quorum;
  if (event.kind == kCommit && !std::exchange(training_, true)) {
    Say(Importance::kNews, "training from step ", event.step.value());
  }
}

void Narrator::OnLogLine(const Event& event) {
  if (event.kind == Event::Kind::kInfo) return Say(Importance::kDetail, event.reason);
  // A shard's is NAME/NUMBER. What follows "NAME: " is about the whole job.
  const std::string& speaker = event.replica.text;
  const std::string name =
      absl::StartsWith(event.reason, speaker) ? speaker : speaker.substr(0, speaker.rfind('/'));
  const std::string text(absl::StripPrefix(event.reason, name + ": "));
  if (repeats_.IsNew(std::string(absl::StripPrefix(text, name + " ")), speaker)) {
    Say(Importance::kWarning, text);
  } else {
    Say(Importance::kDetail, event.reason);
  }
}

void Narrator::OnHeal(const Event& event) {
  const int64_t step = event.step;
  if (event.file.empty()) {
    const bool is_back = gone_.erase(event.replica) > 0;
    if (!training_) return;
    return Say(Importance::kNews, event.replica.text, is_back ? " rejoined" : " joined",
               " at step ", step, ", with the state of ", event.peers);
  }
  // One whose heal has broken off loads a checkpoint too, and that is nothing to the job.
  const bool job_is_ahead = std::ranges::any_of(slots_, [&](const Slot& slot) {
    return slot.has_trained() && slot.page->held > step && slot.name != event.replica;
  });
  const std::string text = absl::StrCat("resumed from step ", step, ": ", event.file);
  if (!(job_is_ahead && training_) && repeats_.IsNew(text, event.replica.text))
    Say(Importance::kNews, text);
}

void Narrator::OnAbort(const Event& event) {
  // The one that has vetoed a step knows best why. It may not be the first to tell.
  const bool has_failed = absl::StartsWith(event.reason, "vetoed: ");
  if (event.quorum <= latest_retried_ && !(has_failed && !retry_.empty())) return;
  latest_retried_ = std::max(latest_retried_, event.quorum);
  if (SteadyNow() < lost_one_at_ + kTimeToExplain) return;
  if (retry_.empty()) retry_at_ = SteadyNow() + kTimeToExplain;
  if (!retry_.empty() && !has_failed) return;
  retry_ = absl::StrCat(
      "step ", event.step.value(), " was retried: ",
      absl::StrReplaceAll(event.reason, {{"vetoed: ", event.replica.text + " failed with "},
                                         {"vetoed by", "it failed on"},
                                         {"quorum " + ToString(event.quorum), "the job"}}));
}

void Narrator::OnCheckpoint(const Event& event) const {
  const bool is_finishing = std::ranges::any_of(slots_, [](const Slot& slot) {
    return slot.page->stage == StatusPage::Stage::kFinishing || slot.past_finish();
  });
  if (is_finishing && absl::StartsWith(event.file, run_folder_)) return;
  Say(Importance::kNews, "saved step ", event.step.value(), ": ", event.file);
}

void Narrator::OnStatus(const wire::LauncherReply& reply) {
  const wire::JobStatus& job = reply.job();
  leader_ = job.leader();
  if (waiting_.Update(job.waiting(), kLongWait)) {
    Say(Importance::kNews, "the job is held up: ", waiting_.text);
  }
  // Without any of them, the program has given its replicas or its job names of its own.
  if (job.replicas().empty()) return;
  if (std::exchange(other_replicas_, reply.other_replicas()) != other_replicas_) {
    Say(Importance::kNews, "the job has ", Count(other_replicas_, "replica"),
        " besides this run's");
  }
  std::map<std::string, const wire::ReplicaStatus*> listed;
  for (const wire::ReplicaStatus& replica : job.replicas()) listed[replica.name()] = &replica;
  for (const Slot& slot : slots_) {
    Condition& absence = absences_[slot.name];
    if (!absence.Update(WhyAbsent(slot, listed[slot.name.text]), kLongAbsence)) continue;
    Say(Importance::kNews, slot.name.text, " ", absence.text);
    if (slot.has_trained()) OnGone(slot);
  }
}

int Narrator::absent() const {
  return static_cast<int>(std::ranges::count_if(slots_, [this](const Slot& slot) {
    const auto absence = absences_.find(slot.name);
    return slot.has_trained() && !slot.scaled_away && absence != absences_.end() &&
           absence->second.told;
  }));
}

void Narrator::OnDeath(const Slot& slot, const std::string& what, bool injected) {
  Say(injected ? Importance::kNews : Importance::kWarning, what, HowOthersFare(slot));
  OnGone(slot);
}

void Narrator::OnDrained(const Slot& slot) {
  Say(Importance::kNews, slot.name.text, " was drained at step ", slot.page->held.load(),
      HowOthersFare(slot));
  OnGone(slot);
}

void Narrator::OnGone(const Slot& slot) {
  if (training_ && slot.page->stage != StatusPage::Stage::kNoManager) gone_.insert(slot.name);
  lost_one_at_ = SteadyNow();
  retry_.clear();
}

void Narrator::OnTick() {
  if (retry_.empty() || SteadyNow() < retry_at_) return;
  Say(Importance::kNews, std::exchange(retry_, ""));
}

std::string Narrator::HowOthersFare(const Slot& gone) const {
  const int64_t others = other_replicas_ + std::ranges::count_if(slots_, [](const Slot& slot) {
                           return slot.has_trained() && !slot.process->over() && !slot.scaled_away;
                         });
  if (others == 0 || gone.page->commits == gone.commits_before) return "";
  if (others < min_replicas_) {
    return absl::StrCat("; training waits, as --min_replicas is ", min_replicas_);
  }
  return others == 1 ? "; the other one goes on" : absl::StrCat("; the other ", others, " go on");
}

}  // namespace stayline::cli
