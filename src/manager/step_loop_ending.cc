// How a replica ends: it leaves, gives up, stops the job or finishes it. In each case it first sees
// to it that the state lives on, in other replicas or on disk (G9).

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

#include "base/environment.h"
#include "base/log.h"
#include "base/sleep.h"
#include "base/status.h"
#include "checkpoint/run_folder.h"
#include "manager/step_loop.h"

namespace stayline {
namespace {

using protocol::AuditScope;
using protocol::Intent;
using protocol::MemberRules;

constexpr absl::Duration kSaveAgainAfter = absl::Seconds(1);
// A program that takes nothing but read-only steps for this long may never train again.
constexpr absl::Duration kLongestAlone = absl::Minutes(1);

// A launcher tells its user how to resume, and removes the run's folder.
bool HasLauncher() { return !Environment(kRunFolderVariable).empty(); }

absl::Status WithFailureToSave(const absl::Status& error, const absl::Status& saved) {
  return saved.ok() ? error : Reword(error, absl::StrCat(error.message(), "; ", saved.message()));
}

}  // namespace

absl::Status StepLoop::Retire() {
  holds_final_state_ |= council_->Whether("leave", std::mem_fn(&MemberRules::holds_final_state));
  // Whoever has asked for a drain can still make room on a disk, or kill the replica.
  const bool drained = council_->Whether("see why it leaves", std::mem_fn(&MemberRules::drained));
  const absl::Status saved =
      SecureState(drained ? SteadyNow() + equipment_.timeout : absl::InfinitePast());
  const absl::Status dismissal = council_->Depart(false);
  if (saved.ok()) SetStage(dismissal);
  return drained && !saved.ok() ? saved : WithFailureToSave(dismissal, saved);
}

absl::Status StepLoop::StopWaiting(const absl::Status& reason) {
  return WithFailureToSave(reason, SecureState());
}

absl::Status StepLoop::SecureState(absl::Time deadline) {
  while (whole_ && council_->AwaitTurnToSave(false)) {
    const absl::StatusOr<CheckpointSaver::Result> result = saver_.Save();
    const absl::Status saved = result.ok() ? result->anywhere : result.status();
    council_->ReportSave(saved.ok());
    if (saved.ok()) {
      if (shard_ == 0 && !HasLauncher()) {
        LogWarning("the job's state is saved; to resume it, set ", kCheckpointDirVariable, "=",
                   equipment_.page.saved_in());
      }
      break;
    }
    if (!result.ok() ||
        !council_->Whether("try again", [&](auto&) { return SteadyNow() < deadline; })) {
      return Annotate(saved, "this replica could not save the job's state");
    }
    SleepFor(kSaveAgainAfter, {});
  }
  return absl::OkStatus();
}

bool StepLoop::GoesOnAlone() {
  if (!council_->AwaitTurnToSave(false)) return false;
  const absl::Time since = alone_since_.emplace(alone_since_.value_or(SteadyNow()));
  const absl::Time until = since + std::min(equipment_.timeout, kLongestAlone);
  // It keeps its turn meanwhile, so that other holders do not take the same step beside it.
  if (council_->Whether("go on", [&](auto&) { return SteadyNow() < until; })) return true;
  if (const absl::Status saved = SaveAside("it ends among read-only steps"); !saved.ok()) {
    LogWarning(name_.text, " could not save the job's state: ", saved.message());
  }
  council_->ReportSave(false);
  return false;
}

absl::Status StepLoop::SaveAside(absl::string_view why) {
  ASSIGN_OR_RETURN(const std::string folder, saver_.SaveAside());
  if (shard_ == 0) {
    LogWarning(name_.text, " may have other weights swapped in, as ", why,
               "; if it has not, resume with --checkpoint_dir ", folder);
  }
  return absl::OkStatus();
}

absl::Status StepLoop::Abandon(const absl::Status& reason, std::optional<bool> whole) {
  if (holds_final_state_) return absl::OkStatus();
  whole_ = whole.value_or(whole_) && started_;
  const absl::Status why = reason.ok() ? Error(kAborted, "its program gave up") : reason;
  council_->Stop(why);
  {
    // Its siblings may be waiting for this shard in a collective of their own.
    const std::jthread timer([this, &why](const std::stop_token& stop) {
      shards::ShardGroup& shards = council_->shards();
      if (!shards.alone() && SleepFor(council_->heartbeat_timeout(), stop)) shards.Lose(why);
    });
    if (const std::shared_ptr<OpenStep> step = open_step()) {
      step->Veto(why);
      StopKeeping(*step);
      CloseStep();
      // The step's samples may be to blame, and no vote is going to say so.
      council_->With([&](MemberRules& rules) {
        const absl::Status veto = protocol::VetoFor(why);
        if (rules.slot().has_value() && !protocol::MayPass(veto)) rules.CountVeto(intent_, veto);
      });
    }
    early_verdict_.reset();
    EndTerm(why);
    whole_ = council_->shards().Agree("give up", whole_ ? absl::OkStatus() : why).ok();
  }
  const absl::Status saved = SecureState();
  council_->Depart(false).IgnoreError();
  return saved;
}

void StepLoop::StopJob(const absl::Status& reason) {
  stop_.Update(reason.ok() ? Error(kAborted, "the program has stopped the job") : reason);
}

void StepLoop::AnnounceStop(Step step, const absl::Status& reason) {
  equipment_.events.Record({.kind = Event::Kind::kStop,
                            .step = step,
                            .quorum = term_.has_value() ? term_->id() : assigned_.quorum,
                            .reason = std::string(reason.message())});
  council_->With([&](MemberRules& rules) { rules.Stop(reason); });
}

absl::Status StepLoop::Stop(const absl::Status& reason) {
  AnnounceStop(assigned_.number, reason);
  EndTerm(reason);
  return Retire();
}

absl::Status StepLoop::Finish(bool audit) {
  RETURN_IF_ERROR(DropUntouchedStep());
  if (!holds_final_state_) {
    whole_ = audit;
    if (shard_ == 0) equipment_.page->stage = StatusPage::Stage::kFinishing;
    if (!stop_.ok()) return Stop(stop_);
    RETURN_IF_ERROR(VoteToFinish(audit));
  }
  council_->StopWatchingSignals();
  return absl::OkStatus();
}

absl::Status StepLoop::VoteToFinish(bool audit) {
  const Intent intent = {.kind = protocol::StepKind::kFinish};
  auditor_.BeginStep();
  for (absl::Time deadline = SteadyNow() + equipment_.patience();;) {
    if (absl::Status joined = AwaitTerm(intent, deadline); !joined.ok()) {
      if (!holds_final_state_) return joined;
      // The vote has reached others and not this replica, so one of those has saved and leads.
      const MutexLock lock(mutex_);
      step_.is_leader &= equipment_.folders().empty();
      return absl::OkStatus();
    }
    // A member that trains on would otherwise wait for this one in its next operation.
    equipment_.group->Abort("this replica is finishing");
    StepInfo last = council_->With([&](MemberRules& rules) { return rules.Plan(intent); });
    SetStep(last);
    if (term_->healing()) term_->Oversee([] { return true; });
    const protocol::Verdict verdict =
        Vote(intent, {.evidence = {.scope = audit ? AuditScope::kWindow : AuditScope::kDeclined}});
    if (verdict.somebody_trains) {
      SetStage(council_->Depart(false));
      return Error(kLeft,
                   "other replicas train on, so this one has left the job instead of ending it");
    }
    if (verdict.quorum_ends) continue;
    assigned_ = last;
    term_.reset();
    const absl::Status saved = SaveLastState(last);
    if (!saved.ok()) AnnounceStop(last.number, saved);
    holds_final_state_ = saved.ok();
    SetStep(last);
    SetStage(saved);
    council_->Depart(saved.ok()).IgnoreError();
    return saved;
  }
}

// Each member gets a turn, until one has saved. That one is the leader from then on: the program
// may have it write the result, and the one before may have died.
absl::Status StepLoop::SaveLastState(StepInfo& last) {
  if (last.number == 0 || equipment_.folders().empty()) return absl::OkStatus();
  absl::Status failure;
  for (int turn = 0; turn < 2; ++turn) {
    if (!council_->AwaitTurnToSave(true)) {
      last.is_leader = false;
      const auto ended_well = [](MemberRules& rules) {
        return rules.released_by().has_value() || rules.holds_final_state();
      };
      return council_->Whether("see who has saved", ended_well)
                 ? absl::OkStatus()
                 : Error(kAborted, "the replica was ended before the job's last state was saved");
    }
    last.is_leader |= council_->Whether("see if it leads", std::mem_fn(&MemberRules::chosen));
    failure = TakeTurnAtFinish(turn == 0);
    council_->ReportSave(failure.ok());
    if (!failure.ok()) continue;
    if (shard_ == 0 && !HasLauncher() && equipment_.run_folder.has_value()) {
      checkpoint::RemoveRunFolderOnSuccess(equipment_.run_folder->path());
    }
    return failure;
  }
  return Annotate(failure, "the job has done its steps, but its last state was not saved as asked");
}

absl::Status StepLoop::TakeTurnAtFinish(bool first) {
  if (council_->shards()
          .Agree("see if it is whole", whole_ ? absl::OkStatus() : absl::AbortedError(""))
          .ok()) {
    ASSIGN_OR_RETURN(const CheckpointSaver::Result result, saver_.Save());
    return result.as_asked;
  }
  if (first) return Error(kAborted, "another member may not have changed its state");
  return equipment_.job_folder.has_value() ? SaveAside("its state has changed since the last step")
                                           : absl::OkStatus();
}

void StepLoop::SetStage(const absl::Status& ending) const {
  using Stage = StatusPage::Stage;
  if (shard_ != 0 || ExitCode(ending) == 1) return;
  if (holds_final_state_) {
    equipment_.page->held =
        council_->With([](MemberRules& rules) { return rules.version()->step; });
    equipment_.page->stage = Stage::kFinished;
  } else {
    equipment_.page->stage = ending.code() == kLeft ? Stage::kDrained : Stage::kTooLate;
  }
}

}  // namespace stayline
