#include "protocol/ending.h"

#include <algorithm>

#include "base/status.h"

namespace stayline::protocol {
namespace {

constexpr absl::Duration kSaveAgainAfter = absl::Seconds(1);
// A program that takes nothing but read-only steps for this long may never train again.
constexpr absl::Duration kLongestAlone = absl::Minutes(1);
constexpr int kTurnsAtFinish = 2;

absl::Status WithFailureToSave(const absl::Status& error, const absl::Status& saved) {
  return saved.ok() ? error : WithSuffix(error, "; ", saved.message());
}

}  // namespace

void Ending::Retire(const Then<absl::Status>& then) {
  holds_final_state_ |= rules_.holds_final_state();
  // Whoever has asked for a drain can still make room on a disk, or kill the replica.
  const bool drained = rules_.drained();
  const absl::Time deadline = drained ? sequence_.now() + timeout_ : absl::InfinitePast();
  SaveIfLastHolder(deadline, [=, this](const absl::Status& saved) {
    membership_.Depart(false, [=, this](const absl::Status& dismissal) {
      if (saved.ok()) MarkEnded(dismissal);
      then(drained && !saved.ok() ? saved : WithFailureToSave(dismissal, saved));
    });
  });
}

void Ending::StopWaiting(const absl::Status& reason, const Then<absl::Status>& then) {
  SaveIfLastHolder(absl::InfinitePast(),
                   [=](const absl::Status& saved) { then(WithFailureToSave(reason, saved)); });
}

void Ending::Abandon(const Then<absl::Status>& then) {
  SaveIfLastHolder(absl::InfinitePast(), [this, then](const absl::Status& saved) {
    membership_.Depart(false, [=](const absl::Status& /*dismissal*/) { then(saved); });
  });
}

void Ending::LeaveToOthers(const Then<absl::Status>& then) {
  membership_.Depart(false, [this, then](const absl::Status& dismissal) {
    MarkEnded(dismissal);
    then(
        Error(kLeft, "other replicas train on, so this one has left the job instead of ending it"));
  });
}

void Ending::SaveIfLastHolder(absl::Time deadline, const Then<absl::Status>& then) {
  if (!whole_) return then(absl::OkStatus());
  const auto on_saved = [=, this](const Saving::Outcome& outcome) {
    membership_.ReportSave(outcome.anywhere.ok());
    if (outcome.anywhere.ok()) {
      sequence_.Do(action::AdviseResume{});
      return then(absl::OkStatus());
    }
    if (!outcome.captured.ok() || sequence_.now() >= deadline) {
      return then(Annotate(outcome.anywhere, "this replica could not save the job's state"));
    }
    sequence_.SleepUntil(sequence_.now() + kSaveAgainAfter,
                         [=, this] { SaveIfLastHolder(deadline, then); });
  };
  membership_.AwaitTurnToSave(
      false, [=, this](bool turn) { turn ? saving_.Save(on_saved) : then(absl::OkStatus()); });
}

void Ending::DecideToGoOnAlone(absl::Time since, const Then<bool>& then) {
  membership_.AwaitTurnToSave(false, [=, this](bool turn) {
    // It keeps its turn meanwhile, so that other holders do not take the same step beside it.
    const bool has_time = sequence_.now() - std::min(timeout_, kLongestAlone) < since;
    if (!turn || has_time) return then(turn);
    saving_.SaveAside("it ends among read-only steps", [this, then](const absl::Status& saved) {
      if (!saved.ok()) {
        sequence_.Log(LogLevel::kWarning, rules_.name().text,
                      " could not save the job's state: ", saved.message());
      }
      membership_.ReportSave(false);
      then(false);
    });
  });
}

void Ending::FinishJob(StepInfo& last, const Then<absl::Status>& then) {
  sequence_.Do(action::Disconnect{});
  SaveLastState(last, 0, [this, &last, then](const absl::Status& saved) {
    if (!saved.ok()) membership_.AnnounceStop(last.number, last.quorum, saved);
    holds_final_state_ = saved.ok();
    MarkEnded(saved);
    membership_.Depart(saved.ok(), [=](const absl::Status& /*dismissal*/) { then(saved); });
  });
}

void Ending::SaveLastState(StepInfo& last, int turn, const Then<absl::Status>& then) {
  if (last.number == 0 || !saving_.has_folder()) return then(absl::OkStatus());
  const auto on_tried = [=, this, &last](const absl::Status& saved) {
    membership_.ReportSave(saved.ok());
    if (saved.ok()) sequence_.Do(action::RemoveRunFolder{});
    if (!saved.ok() && turn + 1 < kTurnsAtFinish) return SaveLastState(last, turn + 1, then);
    then(Annotate(saved, "the job has done its steps, but its last state was not saved as asked"));
  };
  membership_.AwaitTurnToSave(true, [=, this, &last](bool its_turn) {
    last.is_leader = its_turn && (last.is_leader || rules_.chosen());
    if (its_turn) return TakeTurnAtFinish(turn, on_tried);
    then(rules_.released_by().has_value() || rules_.holds_final_state()
             ? absl::OkStatus()
             : Error(kAborted, "the replica was ended before the job's last state was saved"));
  });
}

void Ending::TakeTurnAtFinish(int turn, const Then<absl::Status>& then) {
  if (whole_) return saving_.Save([then](const Saving::Outcome& saved) { then(saved.as_asked); });
  if (turn == 0) return then(Error(kAborted, "another member may not have changed its state"));
  if (!saving_.has_job_folder()) return then(absl::OkStatus());
  saving_.SaveAside("its state has changed since the last step", then);
}

void Ending::MarkEnded(const absl::Status& ending) {
  using enum action::MarkEnded::How;
  if (ExitCode(ending) == 1) return;
  if (holds_final_state_) return sequence_.Do(action::MarkEnded{kFinished, rules_.version()->step});
  sequence_.Do(action::MarkEnded{ending.code() == kLeft ? kDrained : kTooLate});
}

}  // namespace stayline::protocol
