// Who shares the work of a step. A step that is kept begins under one quorum's assignment, and ends
// in another quorum, of some of the same replicas.

#ifndef STAYLINE_PROTOCOL_WORK_ASSIGNMENT_H_
#define STAYLINE_PROTOCOL_WORK_ASSIGNMENT_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "protocol/messages.h"
#include "stayline/step.h"

namespace stayline::protocol {

std::optional<Rank> RankIn(const Quorum& quorum, const ReplicaName& name);

struct WorkAssignment {
  // Fills in all that follows from the members. `self` is one of `among`, which is the quorum of
  // the assignment or one that it Covers.
  void Describe(const Quorum& among, const ReplicaName& self, StepInfo& step) const;

  // Whether all members of `later` were in this assignment.
  bool Covers(const Quorum& later) const;
  // Whether as many of them have a share as the job needs in a step.
  bool LeavesEnoughIn(const Quorum& later) const;
  uint64_t Digest() const;

  std::shared_ptr<const Quorum> quorum;
  bool to_all = false;           // Otherwise the quorum's joiners sit the step out.
  std::vector<int> speeds = {};  // By rank in `quorum`. Empty if the shares are even.
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_WORK_ASSIGNMENT_H_
