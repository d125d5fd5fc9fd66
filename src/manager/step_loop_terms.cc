// From one term to the next: asking for a quorum until one works, and leaving the job.

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"

#include "base/log.h"
#include "base/status.h"
#include "manager/step_loop.h"

namespace stayline {
namespace {

using protocol::Intent;
using protocol::MemberRules;

// Whether another quorum might do better.
bool IsTransient(const absl::Status& error) {
  const absl::StatusCode code = error.code();
  return code == kPeerLost || code == kAborted || code == kDeadline || code == kCorrupt;
}

}  // namespace

absl::Status StepLoop::Introduce() {
  if (started_) return absl::OkStatus();
  RETURN_IF_ERROR(council_->Describe(equipment_.registry.layout(), equipment_.handles()));
  started_ = true;
  return absl::OkStatus();
}

absl::Status StepLoop::AwaitTerm(const Intent& intent, absl::Time& deadline) {
  RETURN_IF_ERROR(Introduce());
  for (absl::Status failure;;) {
    if (term_.has_value()) failure = council_->CheckSeat(intent);
    if (term_.has_value() && !failure.ok()) EndTerm(failure);
    if (term_.has_value()) {
      if (intent.read_only() || !council_->With(std::mem_fn(&MemberRules::audit_is_due))) {
        return absl::OkStatus();
      }
      RETURN_IF_ERROR(AuditBeforeSaving());
      deadline = SteadyNow() + equipment_.patience();
      continue;
    }
    BackOff();
    ASSIGN_OR_RETURN(const bool resumed, checkpointer_.ResumeIfStateless());
    if (resumed) {
      deadline = SteadyNow() + equipment_.patience();
      origin_ = Origin::kCheckpoint;
    }
    const absl::StatusOr<protocol::Seat> seat = council_->AwaitQuorum(intent, failure, deadline);
    if (!seat.ok()) return seat.status().code() == kDeadline ? seat.status() : Retire();
    ASSIGN_OR_RETURN(const bool gave_way, PreferCheckpoint(*seat));
    failure = gave_way ? absl::OkStatus() : BeginTerm(*seat);
    // The time that it took to load or to heal does not count.
    if (failure.ok() && (gave_way || term_->healed()))
      deadline = SteadyNow() + equipment_.patience();
    if (!failure.ok() && !MayAskAgain(failure)) return failure;
  }
}

absl::Status StepLoop::AuditBeforeSaving() {
  auditor_.BeginStep();
  const absl::Status reason = Vote({.kind = protocol::StepKind::kAudit}, {}).outcome.reason;
  return IsMisuse(reason) ? reason : absl::OkStatus();
}

bool StepLoop::MayAskAgain(const absl::Status& failure) {
  if (!IsTransient(failure) || !council_->crew().loss().ok()) return false;
  if (shard_ == 0) LogInfo(name_.text, " asks for another quorum: ", failure.message());
  ++failures_in_a_row_;
  return true;
}

absl::StatusOr<bool> StepLoop::PreferCheckpoint(const protocol::Seat& seat) {
  const absl::StatusOr<bool> newer = checkpointer_.HasNewerThan(seat);
  if (newer.ok() && !*newer) return false;
  GiveUp(newer.ok() ? Error(kAborted, "it has a newer checkpoint") : newer.status());
  RETURN_IF_ERROR(newer.status());
  ASSIGN_OR_RETURN(const bool loaded, checkpointer_.Resume(*seat.quorum));
  if (loaded) origin_ = Origin::kCheckpoint;
  return true;
}

absl::Status StepLoop::BeginTerm(const protocol::Seat& seat) {
  absl::Cleanup on_exception = [this] {
    GiveUp(Error(kAborted, "a state hook threw an exception"));
  };
  absl::Status begun = term_.emplace(equipment_, *council_, seat, shard_).Begin();
  std::move(on_exception).Cancel();
  if (begun.ok() && term_->healed()) origin_ = Origin::kPeers;
  if (!begun.ok()) GiveUp(begun);
  return begun;
}

void StepLoop::EndTerm(const absl::Status& reason) {
  term_.reset();
  council_->Vacate(reason);
}

void StepLoop::GiveUp(const absl::Status& reason) {
  EndTerm(reason);
  // Members may be waiting for this one to connect, and it may never ask for another quorum.
  council_->Withdraw();
}

absl::Status StepLoop::Retire() {
  holds_final_state_ |= council_->Whether("leave", std::mem_fn(&MemberRules::holds_final_state));
  const absl::Status saved = checkpointer_.SaveBeforeLeaving();
  const absl::Status dismissal = council_->Depart(false);
  return saved.ok() ? dismissal : saved;
}

void StepLoop::BackOff() const {
  constexpr int kFreeFailures = 3;
  if (failures_in_a_row_ <= kFreeFailures) return;
  absl::SleepFor(absl::Milliseconds(1 << std::min(failures_in_a_row_ - kFreeFailures, 9)));
}

}  // namespace stayline
