// All that a replica does, in its order, as one state machine. Events and the time go in, and
// effects and actions come out; it has no I/O, clock or thread. The Manager and the simulator are
// its two drivers. A replica of several shards has one machine, on shard 0.
//
// A driver reports a call of the program's, and carries out actions, reporting their results, until
// one is a Return. While there is no action it waits for other events, or for wake_at().
//
// This class has the order of a step. The longer procedures are in its parts, each of which uses
// only those before it: Timing, Membership, Voting, Writing, Saving, Restoring, Ending and Joining.

#ifndef STAYLINE_PROTOCOL_REPLICA_MACHINE_H_
#define STAYLINE_PROTOCOL_REPLICA_MACHINE_H_

#include <climits>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "protocol/actions.h"
#include "protocol/ending.h"
#include "protocol/joining.h"
#include "protocol/member_rules.h"
#include "protocol/membership.h"
#include "protocol/reports.h"
#include "protocol/restoring.h"
#include "protocol/saving.h"
#include "protocol/sequence.h"
#include "protocol/voting.h"
#include "protocol/writing.h"

namespace stayline::protocol {

// For one thread at a time.
class ReplicaMachine {
 public:
  // As in ManagerOptions.
  struct Options {
    Hello identity;
    absl::Duration timeout;
    int max_vetoes = INT_MAX;
    int64_t audit_steps = 0;
    CheckpointPolicy checkpoints = {};
  };

  ReplicaMachine(const Options& options, const std::function<uint64_t()>& draw_nonce);
  ReplicaMachine(const ReplicaMachine&) = delete;
  ReplicaMachine& operator=(const ReplicaMachine&) = delete;

  // These two move the call on, and return its next actions; none if it has to wait.
  std::vector<Action> OnReport(Report report, const Now& now);
  std::vector<Action> OnWake(const Now& now);
  // When a call that waits wants OnWake. Any of the events below makes that now.
  absl::Time wake_at() const { return sequence_.wake_at(); }

  // The stream to the lighthouse.
  void OnConnected() { Notified().OnConnected(); }
  void OnMessage(const Downward& message, absl::Time now);
  // `waits` is as in Timing::Sample.
  void OnHeartbeatDue(bool waits, absl::Time now);
  void OnDisconnected(const absl::Status& reason) { Notified().OnDisconnected(reason); }

  // The replica's own threads and shards.
  void OnRequest(const Request& request) { Notified().OnRequest(request); }
  // Some shard has moved state.
  void OnProgress() { rules_.NoteProgress(); }
  // The quorum is over for all shards: one has seen a member die, say.
  void OnInterruption(QuorumId quorum, const absl::Status& reason) {
    Notified().OnInterruption(quorum, reason);
  }
  // A shard is lost. The replica leaves at once, and a call in progress need not be completed.
  void OnLoss(const absl::Status& loss) { Notified().OnLoss(loss); }

  // After each of the above.
  Effects TakeEffects() { return std::exchange(sequence_.effects(), {}); }

  const MemberRules& rules() const { return rules_; }

 private:
  Membership& Notified() {
    sequence_.OnEvent();
    return membership_;
  }

  void On(const call::Open& call);
  void On(const call::SetInitialStep& call);
  void On(call::Introduce& call);
  void On(const call::Start& call);
  void On(const call::SettleContributions& call);
  void On(call::Commit& call);
  void On(const call::AwaitChange& call);
  void On(const call::Abandon& call);
  void On(const call::Close& call);

  // From Start to the open step.
  void PlanStep();
  void ReviewSamples(const result::Samples& samples);
  void SaveAndOpenStep();
  void OpenStep();
  void StopJob(const absl::Status& reason);

  // From a lost member to the quorum in which the step goes on.
  void KeepStep(const Verdict& verdict);
  void BeginMakingUp(bool whole);
  void ReturnStepAsItIs(action::Return answer);

  // From the vote to the end of Commit.
  void Vote(call::Commit own);
  void CloseStep(const Verdict& verdict);
  void RecordOutcome(const Verdict& verdict);

  void VoteToFinish(const absl::Status& joined);

  void Return(action::Return answer);
  Then<absl::Status> ReturnStatus();

  const absl::Duration timeout_;
  const int64_t audit_steps_;
  const std::function<uint64_t()> draw_nonce_;
  std::optional<int64_t> max_skipped_samples_;  // Set if there is a sampler.
  bool introduced_ = false;

  Sequence sequence_;
  MemberRules rules_;
  Timing timing_;
  Membership membership_;
  Voting voting_;
  Writing writing_;
  Saving saving_;
  Restoring restoring_;
  Ending ending_;
  Joining joining_;

  // The latest step.
  Intent intent_;
  StepInfo step_;                         // As the program first got it.
  QuorumId runs_in_;                      // Another than `step_.quorum` if it has been kept.
  bool partly_averaged_ = false;          // As in SettleContributions.
  std::vector<std::string> skips_;        // The samples that it is the first to leave out.
  std::optional<Verdict> early_verdict_;  // It could not be kept, and Commit has yet to say so.
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_REPLICA_MACHINE_H_
