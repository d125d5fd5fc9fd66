// From one term to the next: asking for a quorum until one works.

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
  // So that NCCL is set up with the quorum. A group that has another GPU already keeps that.
  if (gpus_of_state_.size() == 1) equipment_.group->UseGpu(*gpus_of_state_.begin()).IgnoreError();
  RETURN_IF_ERROR(council_->Describe(equipment_.registry.layout(), equipment_.handles()));
  started_ = true;
  return absl::OkStatus();
}

absl::Status StepLoop::AwaitTerm(const Intent& intent, absl::Time& deadline) {
  RETURN_IF_ERROR(Introduce());
  for (;;) {
    const absl::Status fit = term_.has_value() ? council_->CheckSlot(intent) : absl::OkStatus();
    if (!fit.ok()) EndTerm(fit);
    if (!term_.has_value()) {
      RETURN_IF_ERROR(AwaitNewTerm(intent, fit, deadline));
    } else if (!intent.read_only() && council_->With(std::mem_fn(&MemberRules::audit_is_due))) {
      RETURN_IF_ERROR(AuditBeforeSaving());
      deadline = SteadyNow() + equipment_.patience();
    } else {
      return absl::OkStatus();
    }
  }
}

absl::Status StepLoop::AwaitNewTerm(const Intent& intent, absl::Status failure,
                                    absl::Time& deadline) {
  // The time that it takes to load or to heal does not count.
  const auto renew = [&] { deadline = SteadyNow() + equipment_.patience(); };
  do {
    BackOff();
    ASSIGN_OR_RETURN(const bool resumed, loader_.ResumeIfStateless());
    if (resumed) {
      renew();
      origin_ = Origin::kCheckpoint;
    }
    const absl::StatusOr<protocol::QuorumSlot> slot = AwaitSlot(intent, failure, deadline);
    if (!slot.ok())
      return slot.status().code() == kDeadline ? StopWaiting(slot.status()) : Retire();
    ASSIGN_OR_RETURN(const bool gave_way, PreferCheckpoint(*slot));
    failure = gave_way ? absl::OkStatus() : BeginTerm(*slot);
    if (failure.ok() && (gave_way || term_->healed())) renew();
  } while (!failure.ok() && MayAskAgain(failure));
  return failure.ok() ? failure : StopWaiting(failure);
}

absl::StatusOr<protocol::QuorumSlot> StepLoop::AwaitSlot(const Intent& intent,
                                                         const absl::Status& failure,
                                                         absl::Time& deadline) {
  const bool was_alone = alone_since_.has_value();
  if (was_alone) deadline = std::min(deadline, SteadyNow() + council_->heartbeat_timeout());
  absl::StatusOr<protocol::QuorumSlot> slot = council_->AwaitQuorum(intent, failure, deadline);
  if (!slot.ok() && intent.read_only() && GoesOnAlone()) {
    slot = council_->EnterAlone(intent);
  } else {
    alone_since_.reset();
  }
  const std::string& folder = slot.ok() ? slot->quorum->checkpoints.folder : "";
  if (!equipment_.job_folder.has_value() && !folder.empty()) {
    equipment_.job_folder.emplace(folder, equipment_.owner);
    if (shard_ == 0) LogInfo(name_.text, " takes the job's checkpoint folder, ", folder);
  }
  return slot;
}

absl::Status StepLoop::AuditBeforeSaving() {
  auditor_.BeginStep();
  const absl::Status reason = Vote({.kind = protocol::StepKind::kAudit}, {}).outcome.reason;
  return IsMisuse(reason) ? reason : absl::OkStatus();
}

bool StepLoop::MayAskAgain(const absl::Status& failure) {
  if (!IsTransient(failure) || !council_->shards().loss().ok()) return false;
  if (shard_ == 0) LogInfo(name_.text, " asks for another quorum: ", failure.message());
  ++failures_in_a_row_;
  return true;
}

absl::StatusOr<bool> StepLoop::PreferCheckpoint(const protocol::QuorumSlot& slot) {
  const absl::StatusOr<bool> newer = loader_.HasNewerThan(slot);
  if (newer.ok() && !*newer) return false;
  GiveUp(newer.ok() ? Error(kAborted, "it has a newer checkpoint") : newer.status());
  RETURN_IF_ERROR(newer.status());
  ASSIGN_OR_RETURN(const bool loaded, loader_.Resume(*slot.quorum));
  if (loaded) origin_ = Origin::kCheckpoint;
  return true;
}

absl::Status StepLoop::BeginTerm(const protocol::QuorumSlot& slot) {
  absl::Cleanup on_exception = [this] {
    GiveUp(Error(kAborted, "a state hook threw an exception"));
  };
  absl::Status begun = term_.emplace(equipment_, *council_, slot, shard_).Begin();
  std::move(on_exception).Cancel();
  if (begun.ok() && term_->healed()) origin_ = Origin::kPeers;
  if (!begun.ok()) GiveUp(begun);
  return begun;
}

void StepLoop::EndTerm(const absl::Status& reason) {
  lost_peer_ |= !reason.ok() && term_.has_value() && term_->quorum().members.size() > 1;
  term_.reset();
  council_->ExitQuorum(reason);
}

void StepLoop::GiveUp(const absl::Status& reason) {
  EndTerm(reason);
  // Members may be waiting for this one to connect, and it may never ask for another quorum.
  council_->Withdraw();
}

void StepLoop::BackOff() const {
  constexpr int kFreeFailures = 3;
  if (failures_in_a_row_ <= kFreeFailures) return;
  absl::SleepFor(absl::Milliseconds(1 << std::min(failures_in_a_row_ - kFreeFailures, 9)));
}

}  // namespace stayline
