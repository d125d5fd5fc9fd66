// The part of a ReplicaMachine that keeps the time of the replica's steps. Each heartbeat takes its
// Pace to the lighthouse, where lighthouse/quorum/lateness.h finds the members that hold the others
// up. Whether the replica waits is only looked at then, so a step pays nothing for it.

#ifndef STAYLINE_PROTOCOL_TIMING_H_
#define STAYLINE_PROTOCOL_TIMING_H_

#include <array>
#include <optional>
#include <span>

#include "absl/time/time.h"

#include "protocol/messages.h"
#include "protocol/speed.h"

namespace stayline::protocol {

class Timing {
 public:
  // The program starts a step of any kind, or gets it.
  void OnStart(StepKind kind, absl::Time now);
  // All ballots of a training step have come, and it commits.
  void OnCommit(std::span<const Ballot> ballots, Rank own);
  // A step is over. `committed_in` is set for a training step that has committed.
  void OnEnd(std::optional<QuorumId> committed_in, absl::Time now);
  void OnHealed(Step step, absl::Duration time);
  // A quorum has gone on without this replica, though it was there.
  void OnLeftOut() { left_out_ = true; }

  // `waits` says that on each shard the program is in a call, or has an operation pending. With
  // slack it has work of its own between steps, and is never out of patience.
  Pace Sample(bool waits, absl::Duration slack, absl::Time now);

  const SpeedEstimate& speed() const { return speed_; }

 private:
  // The latest kSize values, in no order. Those that have yet to come are 0.
  template <size_t kSize>
  struct Recent {
    void Add(absl::Duration value) { values[count++ % kSize] = value; }

    std::array<absl::Duration, kSize> values = {};
    size_t count = 0;
  };

  absl::Duration Patience() const;

  SpeedEstimate speed_;
  Recent<32> step_times_;
  Recent<5> compute_times_;
  Pace pace_;
  bool left_out_ = false;
  std::optional<StepKind> step_;  // That which has been started.
  absl::Time since_;              // When the replica began to wait, or was last seen to move.
  std::optional<absl::Time> ended_at_;
  std::optional<QuorumId> committed_in_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_TIMING_H_
