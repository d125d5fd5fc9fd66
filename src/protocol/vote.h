// The vote that ends each step. Members exchange ballots, and each counts them for itself.

#ifndef STAYLINE_PROTOCOL_VOTE_H_
#define STAYLINE_PROTOCOL_VOTE_H_

#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "protocol/messages.h"
#include "stayline/step.h"

namespace stayline::protocol {

// The numbers are part of the wire format.
enum class Choice : uint8_t {
  kYes = 0,
  kFailed = 1,  // An operation failed, perhaps because another member gave up.
  kVeto = 2,    // The program reported an error.
};

// What a member does after the step. The numbers are part of the wire format.
enum class Course : uint8_t {
  kUnknown = 0,  // Its release does not say.
  kStays = 1,
  kLeaves = 2,
  kLeavesAndCanSave = 3,
};

// Sent as it is.
struct Ballot {
  Version version;     // What the member computed its step from.
  uint64_t label = 0;  // A hash of the step's label, or of the deal of a step that is kept.
  int64_t samples = 0;
  StepKind kind = StepKind::kTrain;
  Choice choice = Choice::kFailed;
  uint8_t wants_change = 0;  // The member is leaving, or has heard that the quorum should end.
  Course course = Course::kUnknown;
  uint32_t digest = 0;  // Of the member's replicated state; 0 unless it audits this step.
};

static_assert(std::has_unique_object_representations_v<Ballot>);

struct Verdict {
  StepOutcome outcome;
  bool counted = false;  // All ballots came.
  bool vetoed = false;
  bool diverged = false;  // All audited the step, and only their digests kept it from committing.
  bool quorum_ends = true;
  bool somebody_trains = false;  // At least one ballot is for a training step.
};

// A step commits only if all members took the same step from the same version and voted yes.
// `ballots` has one for each member.
Verdict Count(const std::vector<Member>& members, std::span<const Ballot> ballots);

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_VOTE_H_
