// The part of a ReplicaMachine that takes one vote: it hashes what the audit asks for, exchanges
// ballots, votes again on the whole state if the digests call for that, and acts on the verdict.
// vote.h counts the ballots, and audit.h says who is right.

#ifndef STAYLINE_PROTOCOL_VOTING_H_
#define STAYLINE_PROTOCOL_VOTING_H_

#include "absl/status/status.h"

#include "protocol/member_rules.h"
#include "protocol/membership.h"
#include "protocol/sequence.h"
#include "protocol/timing.h"
#include "protocol/vote.h"

namespace stayline::protocol {

// The replica has a slot when any of these begins. A vote that fails is a verdict of no, and one
// that ends the quorum has left it before `then` is called.
class Voting {
 public:
  Voting(Sequence& sequence, MemberRules& rules, Timing& timing, Membership& membership)
      : sequence_(sequence), rules_(rules), timing_(timing), membership_(membership) {}

  void SetTallySize(size_t size) { tally_size_ = size; }

  // For a step that has come to its end. A `trial` is meant not to commit.
  void Vote(const Intent& intent, call::Commit own, bool trial, Then<Verdict> then);
  // A vote with no step, before a save. It fails only if a hook does.
  void Audit(const Then<absl::Status>& then);
  // For a step that has lost a member, so that it cannot commit in this quorum.
  void VoteNo(const Intent& intent, const absl::Status& loss, Then<Verdict> then);

  // Whether the gradient of the last training step was not finite.
  bool found_non_finite() const { return found_non_finite_; }

 private:
  void Hash(const std::optional<AuditWindow>& window);
  void CastBallot();
  void OnBallots(const result::Ballots& exchanged);
  void OnCounted(Verdict verdict);
  void Conclude(Verdict verdict);
  void ActOnFinding(Verdict& verdict);
  bool at_fault() const;

  Sequence& sequence_;
  MemberRules& rules_;
  Timing& timing_;
  Membership& membership_;
  size_t tally_size_ = 0;
  bool found_non_finite_ = false;
  QuorumId last_voted_in_;

  // The vote in progress.
  Intent intent_;
  Step step_;
  call::Commit own_;
  bool counts_as_attempt_ = true;
  Then<Verdict> then_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_VOTING_H_
