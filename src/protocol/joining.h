// The part of a ReplicaMachine that gets the replica into a quorum that works: it asks the
// lighthouse, prefers a newer checkpoint, connects, heals or serves, and tries again after a
// failure that another quorum may not have.

#ifndef STAYLINE_PROTOCOL_JOINING_H_
#define STAYLINE_PROTOCOL_JOINING_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "protocol/ending.h"
#include "protocol/member_rules.h"
#include "protocol/membership.h"
#include "protocol/restoring.h"
#include "protocol/saving.h"
#include "protocol/sequence.h"
#include "protocol/voting.h"

namespace stayline::protocol {

class Joining {
 public:
  // All of these outlive it.
  struct Parts {
    Sequence& sequence;
    MemberRules& rules;
    Membership& membership;
    Voting& voting;
    Saving& saving;
    Restoring& restoring;
    Ending& ending;
  };

  Joining(const Parts& parts, absl::Duration timeout, std::function<uint64_t()> draw_nonce);

  // Ends at once while the quorum stands. With OK the replica is connected, healed and not revoked.
  // Before any error that may end its program, it has saved the state if it had to.
  //
  // An `intent` that is underway is for a step that has lost a member. Then there is only the
  // asking and connecting, and an error says that the step is not kept.
  void Join(const Intent& intent, Then<absl::Status> then);
  // The same, with what is left of the time of the last Join.
  void JoinAgain(Then<absl::Status> then);

 private:
  void CheckQuorum();
  void BeginAttempt();
  // For a replica with no state, once the lighthouse has said that nobody can heal it.
  void ResumeAndAsk();
  void Ask(bool may_resume);
  void AwaitOffer();
  void OnNoOffer(const absl::Status& reason);
  void OnSlot();
  void PreferCheckpoint(const absl::StatusOr<bool>& has_newer);
  void Connect();
  void OnConnected(const absl::Status& connected);
  void GiveUp(const absl::Status& reason);
  // The time that it takes to load, to heal or to audit does not count.
  void RenewDeadline() { deadline_ = sequence_.now() + timeout_ + rules_.slack(); }
  void Finish(const absl::Status& status) { std::exchange(then_, nullptr)(status); }

  Sequence& sequence_;
  MemberRules& rules_;
  Membership& membership_;
  Voting& voting_;
  Saving& saving_;
  Restoring& restoring_;
  Ending& ending_;
  const absl::Duration timeout_;
  const std::function<uint64_t()> draw_nonce_;
  std::optional<absl::Time> alone_since_;  // If the last quorums were of its own making.

  // The Join in progress.
  Intent intent_;
  absl::Time deadline_;
  absl::Status failure_;  // Why the last quorum was no good, if it was not.
  bool on_standby_ = false;
  std::string explained_;
  absl::Time explain_at_;
  Then<absl::Status> then_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_JOINING_H_
