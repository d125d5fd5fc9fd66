// The vote that ends each step. Members exchange ballots, and each counts them for itself.

#ifndef STAYLINE_PROTOCOL_VOTE_H_
#define STAYLINE_PROTOCOL_VOTE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "protocol/ballot.h"
#include "protocol/messages.h"
#include "stayline/errors.h"
#include "stayline/step.h"

namespace stayline::protocol {

// A step's failure for an error that the program has reported. It remembers whether that error
// was of a kind that may pass.
absl::Status VetoFor(const absl::Status& error);
bool MayPass(const absl::Status& failure);

// Whether a step has failed for the loss of a member, so that the rest could keep it. After a
// timeout, say, the same members would only wait again.
inline bool IsLoss(const absl::Status& failure) {
  return failure.code() == kPeerLost || failure.code() == kAborted;
}

// The job stops when one step has had a gradient that is not finite this many times.
inline constexpr int kMaxNonFiniteTries = 5;

// What a replica, or one of its shards, has found out by the end of a step.
struct Evidence {
  int64_t samples = 0;
  uint64_t digest = 0;
  uint32_t affordable_kib = 0;
  Choice choice = Choice::kYes;
  GradientState gradient = GradientState::kFinite;
  AuditScope scope = AuditScope::kWindow;
  uint8_t saves_next = 0;  // Only that of shard 0 counts.
  uint32_t compute_us = 0;
  uint32_t speed = 0;  // Likewise.
  std::vector<int64_t> tally = {};
  SnapshotVote snapshot = {};  // A shard gives only its wish.

  // Takes in that of the next shard, which has the same samples.
  void Merge(const Evidence& shard);
};

struct Verdict {
  // What has kept a step from committing although all voted yes.
  enum class Finding : uint8_t {
    kNone,
    kNeedsAudit,  // Nothing is decided: all hash their whole state, and vote again.
    kDamage,      // The members in `damaged` differ from the majority.
    kNoMajority,  // The members differ, and nothing says who is right.
    kNotFinite,   // The gradient.
  };

  bool states_differ() const {
    return finding == Finding::kDamage || finding == Finding::kNoMajority;
  }

  StepOutcome outcome;
  bool counted = false;  // All ballots came.
  bool quorum_ends = true;
  // At least one member means to train. One that has just healed may not: its program chose the
  // step before it knew how far the job had come.
  bool somebody_trains = false;

  Finding finding = Finding::kNone;
  bool audited = false;  // All members but the `damaged` are known to hold one state.
  // Of the digests of the members' snapshots. Neither holds if some have taken none.
  bool snapshots_agree = false;
  bool snapshots_differ = false;
  std::vector<Rank> damaged;
  uint16_t non_finite_tries = 0;
  bool job_stops = false;  // No retry can cure the finding.
};

// How tallies combine, among shards and among members. Any order gives the same result, so the
// exchange is free to add them up along the way.
void AddTally(std::span<const int64_t> part, std::vector<int64_t>& sum);

// A step commits only if all members took the same step from the same version and state, got a
// finite gradient, and voted yes. `ballots` has one for each member.
Verdict Count(const std::vector<Member>& members, std::span<const Ballot> ballots);

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_VOTE_H_
