// Finds out why a step keeps failing: because of a replica, of a sample, or of neither.
//
// Each try of a step that fails ends its quorum, so the lighthouse hears of them all; and it is
// still there when a sample has crashed every replica. After a few failures it forms quorums for
// trials, in which one member takes some of the suspect's samples and nothing commits.
//
//   the whole share, on another member --passes--> on the suspect --fails--> the suspect is benched
//     | fails
//   a sample from elsewhere --fails three times--> the step fails on any sample
//     | passes
//   halves of the share, down to one sample --fails again and again--> that sample is bad
//     | passes
//   the whole share, on the member that has just passed --fails--> only together do they fail
//
// Any other result clears everybody, and the step is tried as usual. The lighthouse knows samples
// only by their place in a share: the members put names to them, and skip them or stop.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_FAULT_SEARCH_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_FAULT_SEARCH_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "protocol/messages.h"

namespace stayline::lighthouse {

class FaultSearch {
 public:
  struct Finding {
    std::string text;  // For the log, and for the status of a replica that is benched.
    std::optional<ReplicaName> bench = {};
  };

  // As in `ready`, of all members.
  struct Program {
    bool assigns_samples = false;
    bool makes_up = false;
  };

  // What becomes of the members of the latest quorum.
  void OnQuorum(std::shared_ptr<const protocol::Quorum> quorum);
  void OnAttempt(const ReplicaName& member, const protocol::Attempt& attempt);
  void OnDeath(const ReplicaName& member);
  void OnLastStep(const ReplicaName& member, const protocol::LastStep& last);

  // Once a member is past the step, what was found there is part of the job's state.
  void OnProgress(Step step);

  // Call these in turn when `next` is about to form: all that can report have done so by then.
  // Only the first Conclude after a quorum has an effect.
  std::optional<Finding> Conclude(const protocol::Quorum& next, const Program& program);
  void Plan(protocol::Quorum& next);

  // False if a further death in that step calls for a search, which needs a retry. The first try of
  // a step that is made up is kept through any number: its members limit the rounds themselves.
  bool MayKeep(Step step) const;

 private:
  enum class Phase : uint8_t { kIdle, kElsewhere, kSuspect, kControl, kHalves, kAlone, kTogether };

  // A member's failure in one try.
  struct Failure {
    ReplicaName member;
    Step step;
    std::string reason;
    bool died = false;
    bool may_pass = false;
  };

  // All that is known of one step.
  struct Search {
    Step step;
    int suspicion = 0;
    bool retried = false;  // It has begun anew since it came under suspicion.
    std::optional<Failure> suspect;
    int failures_of_suspect = 0;

    Phase phase = Phase::kIdle;
    SampleRange range;  // The samples that are still suspected.
    int failures = 0;   // Of trials in this phase.
    int void_trials = 0;
    ReplicaName tester;
    bool tester_failed = false;

    bool searched_in_vain = false;
    std::vector<protocol::BadSample> bad_samples;
    std::string stop;
  };

  // A step that hands a dead member's samples back passes a bad one on, to kill for ever.
  bool PassesDeathsOn(Step step) const;
  std::vector<Failure> FailuresBefore(const protocol::Quorum& next) const;
  std::optional<Finding> OnTry(const std::vector<Failure>& failures, const Program& program);
  std::optional<Finding> OnTrial(const std::vector<Failure>& failures);
  std::optional<Finding> OnPass(int64_t share_size);
  std::optional<Finding> OnFailure(const Failure& failure);
  void Enter(Phase phase);
  void Narrow(int64_t begin, int64_t end);
  Finding Bench();
  Finding Clear(const std::string& text);
  Finding GiveUp(const Failure& failure, const std::string& how);

  SampleRange NextTrial() const;
  ReplicaName NextTester(const std::vector<protocol::Member>& members) const;

  std::shared_ptr<const protocol::Quorum> latest_;  // Until Conclude.
  std::map<ReplicaName, protocol::Attempt> attempts_;
  std::map<ReplicaName, std::optional<protocol::LastStep>> deaths_;

  Search search_;
  bool makes_up_ = false;
  std::optional<Step> save_step_;
  Step last_death_;
  int deadly_steps_ = 0;  // In a row, up to that one.
  bool stopped_ = false;  // Members have stopped the job for what the search has found.
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_FAULT_SEARCH_H_
