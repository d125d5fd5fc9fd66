// How fast a replica computes beside the other members, which sets its share of a global batch.
//
// Each ballot has the time that its member's samples took. From those each member works out its own
// speed and puts that in its later ballots, so all agree on the shares, and no history has to be
// the same on all. A speed leaves the usual one only on evidence that chance would hardly give, for
// a run whose shares stay even repeats bit for bit.

#ifndef STAYLINE_PROTOCOL_SPEED_H_
#define STAYLINE_PROTOCOL_SPEED_H_

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "protocol/ballot.h"
#include "stayline/ids.h"

namespace stayline::protocol {

// By rank, for the step after that of `ballots`. Empty if its shares are to be even.
std::vector<int> SpeedsIn(std::span<const Ballot> ballots);

class SpeedEstimate {
 public:
  // A training step has committed.
  void OnCommit(std::span<const Ballot> ballots, Rank own);

  // This replica's time for a sample over the median member's; exactly 1 if they count as alike.
  double slowdown() const { return slowdown_; }
  // For the ballot.
  uint32_t speed() const;

 private:
  bool DiffersSteadily() const;

  // The latest ratios of that kind, newest first. While the replica counts as usual, a step in
  // which the difference was too small to matter has 1.
  std::deque<double> ratios_;
  double smoothed_ = 1;
  double slowdown_ = 1;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_SPEED_H_
