// What each member sends to all others at the end of a step. protocol/vote.h counts them. The
// numbers of the enums are part of the wire format.

#ifndef STAYLINE_PROTOCOL_BALLOT_H_
#define STAYLINE_PROTOCOL_BALLOT_H_

#include <cstdint>
#include <type_traits>

#include "protocol/messages.h"

namespace stayline::protocol {

enum class Choice : uint8_t {
  kYes = 0,
  kFailed = 1,  // An operation failed, perhaps because another member gave up.
  kVeto = 2,    // The program reported an error.
};

// What a member has seen of the step's gradient. Later values imply earlier faults.
enum class GradientState : uint8_t {
  kFinite = 0,
  kNotFinite = 1,     // The average has a NaN or an infinity.
  kOwnNotFinite = 2,  // And so had what this member put into it.
};

// How much of its state a member has hashed.
enum class AuditScope : uint8_t {
  kWindow = 0,      // The step's window, which may be empty.
  kWantsWhole = 1,  // The same, but all are to hash the whole and vote again.
  kWhole = 2,
  kDeclined = 3,  // The program has changed the state on purpose, so there is nothing to compare.
};

// How many votes a member's state has when members differ.
enum class Trust : uint8_t {
  kUnchecked = 0,   // A copy that no audit has seen.
  kJustHealed = 2,  // A true copy, whose first update no audit has seen.
  kEstablished = 3,
};

// Whether the next training step is to have a snapshot. The greatest wish of any member holds.
enum class SnapshotWish : uint8_t {
  kIndifferent = 0,
  kWanted = 1,  // For a launcher's memory.
  kNotYet = 2,  // It would take too much of this member's time.
  kNeeded = 3,  // For a checkpoint.
};

// A member's part in snapshots, which protocol/saving.h describes.
struct SnapshotVote {
  uint64_t digest = 0;  // Of the state that this step began with. 0 if it has taken no snapshot.
  uint32_t store = 0;   // The same for all members of one launcher. 0 if it has none.
  SnapshotWish wish = SnapshotWish::kIndifferent;
  uint8_t for_disk = 0;  // This step's snapshot is to be a checkpoint, and so must be compared.
  uint16_t saving = 0;   // It has a checkpoint to write, or is writing one.
};

// The speed of a member that is as fast as the others.
inline constexpr uint32_t kUsualSpeed = 1024;

// Sent as it is.
struct Ballot {
  Version version;     // What the member computed its step from.
  uint64_t label = 0;  // A hash of the step's label, or of the assignment of a step that is kept.
  int64_t samples = 0;
  StepKind kind = StepKind::kTrain;
  Choice choice = Choice::kFailed;
  uint8_t wants_change = 0;  // The member is leaving, or has heard that the quorum should end.
  uint8_t leaves = 0;        // After this step.

  GradientState gradient = GradientState::kFinite;
  AuditScope scope = AuditScope::kWindow;
  Trust trust = Trust::kEstablished;
  uint8_t damaged_before = 0;
  uint16_t non_finite_tries = 0;  // Of this step, before this one.
  uint8_t just_healed = 0;        // This is its first vote since.
  uint8_t saves_next = 0;         // It is going to save the state that this step leads to.
  uint32_t affordable_kib = 0;    // What the member has time to hash in the next step.
  uint64_t audited_to = 0;        // The end of the latest window.
  uint64_t digest = 0;            // Of the scope, and of the values that must be equal.
  uint32_t compute_us = 0;        // The time that its samples took. 0 if that says nothing.
  uint32_t speed = 0;             // What its next share is to follow. 0 if shares must be even.
  SnapshotVote snapshot = {};
};

static_assert(std::has_unique_object_representations_v<Ballot>);

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_BALLOT_H_
