// The part of a ReplicaMachine that sees to it that the state lives on, in other replicas or on
// disk, before the replica leaves, stops waiting or finishes the job (G9).

#ifndef STAYLINE_PROTOCOL_ENDING_H_
#define STAYLINE_PROTOCOL_ENDING_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "protocol/member_rules.h"
#include "protocol/membership.h"
#include "protocol/saving.h"
#include "protocol/sequence.h"

namespace stayline::protocol {

// The replica has no slot when any of these procedures begins, except the last.
class Ending {
 public:
  Ending(Sequence& sequence, MemberRules& rules, Membership& membership, Saving& saving,
         absl::Duration timeout)
      : sequence_(sequence),
        rules_(rules),
        membership_(membership),
        saving_(saving),
        timeout_(timeout) {}

  // Whether the state is as the start of a training step has found it. No other is saved.
  bool whole() const { return whole_; }
  void set_whole(bool whole) { whole_ = whole; }
  bool holds_final_state() const { return holds_final_state_; }

  // For a replica that is out of the job, or is to go now. Gives the reason.
  void Retire(const Then<absl::Status>& then);
  // For one that stays in the job, though its program may now end. Gives `reason`.
  void StopWaiting(const absl::Status& reason, const Then<absl::Status>& then);
  // For one whose program gives up. Gives the failure to save, if there was one.
  void Abandon(const Then<absl::Status>& then);
  // For one that wanted to finish while others train on.
  void LeaveToOthers(const Then<absl::Status>& then);

  // For a read-only step that has got no quorum: whether the replica has to take it by itself,
  // since it cannot save before the program has come to a training step. It has taken such steps
  // `since` then.
  void DecideToGoOnAlone(absl::Time since, const Then<bool>& then);

  // After a vote to finish has committed. Each member gets a turn until one has saved, and that one
  // is the leader of `last` from then on: the program may have it write the result, and the one
  // before may have died.
  void FinishJob(StepInfo& last, const Then<absl::Status>& then);

 private:
  // Saves the state if it is whole and nobody else has it, and if that fails tries again until
  // `deadline`.
  void SaveIfLastHolder(absl::Time deadline, const Then<absl::Status>& then);
  void SaveLastState(StepInfo& last, int turn, const Then<absl::Status>& then);
  void TakeTurnAtFinish(int turn, const Then<absl::Status>& then);
  void MarkEnded(const absl::Status& ending);

  Sequence& sequence_;
  MemberRules& rules_;
  Membership& membership_;
  Saving& saving_;
  const absl::Duration timeout_;
  bool whole_ = false;
  bool holds_final_state_ = false;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_ENDING_H_
