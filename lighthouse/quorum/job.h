// One job at the lighthouse: who is connected, and what has become of its latest quorum.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_JOB_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_JOB_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "lighthouse/quorum/effects.h"
#include "lighthouse/quorum/fault_search.h"
#include "lighthouse/quorum/fault_tracker.h"
#include "lighthouse/quorum/finished_runs.h"
#include "lighthouse/quorum/formation.h"
#include "lighthouse/quorum/handover.h"
#include "lighthouse/quorum/job_history.h"
#include "lighthouse/quorum/replica.h"
#include "lighthouse/quorum/settings.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// What a job is lent while it handles one event.
struct Context {
  const Settings& settings;
  const std::function<uint64_t()>& draw_nonce;
  absl::Time now;
  Effects& effects;
  FinishedRuns& finished_runs;
};

class Job {
 public:
  // No quorum forms before `reconnect_until`.
  Job(std::string name, absl::Time reconnect_until);

  // The session's first message is a valid Hello.
  void OnMessage(const Context& context, SessionId session, const protocol::Upward& message);
  void OnDisconnect(const Context& context, SessionId session);
  void OnTick(const Context& context);
  // Returns the replicas that it has told.
  absl::StatusOr<std::vector<ReplicaName>> OnDismiss(const Context& context,
                                                     const protocol::DismissRequest& request);

  // The lighthouse itself was away, so the replicas' silence meant nothing.
  void ExtendDeadlines(const Context& context);

  protocol::JobStatus Status(absl::Time now) const;
  const JobHistory& history() const { return history_; }
  bool Forgettable(absl::Time now) const { return replicas_.empty() && now >= forget_at_; }

 private:
  struct LatestQuorum {
    QuorumId id;
    Version version;
    std::set<ReplicaName> names;
    bool for_finishing = false;
    bool for_trial = false;
    bool ending = false;                    // A member has left it.
    std::optional<std::string> revocation;  // Why it was revoked.
    // If it is an earlier lighthouse's: the members that have yet to reconnect.
    std::set<ReplicaName> absent;
    absl::Time absent_until;
    absl::Time progress_told_at = absl::InfinitePast();
  };

  // Coming and going, in job_arrivals.cc.
  void OnHello(const Context& context, SessionId session, const protocol::Hello& hello);
  void GiveName(const Context& context, Replica& replica);
  void OnLeave(const Context& context, Replica& replica, const protocol::Leave& leave);
  void OnHandover(const Context& context, Replica& replica, const protocol::Handover& handover);
  void OnPredecessor(const Replica& replica, const protocol::LastStep& last);
  void Finish(const Context& context, const Version& version);
  absl::Status CheckStateSurvives(const std::set<ReplicaName>& leavers) const;
  void DropSilent(const Context& context);
  void RefuseDuplicates(const Context& context);
  void RefuseMisfits(const Context& context);
  void RefuseStateless(const Context& context);
  void Refuse(const Context& context, Replica& replica, const absl::Status& reason);
  // `what` is said of the replica in the log. Its state may come back until `may_return_until`.
  void Remove(const Context& context, Replica& replica, const std::string& what,
              absl::Time may_return_until, Phase phase = Phase::kFailed);

  // Quorums, in job.cc.
  void OnStanding(const Context& context, Replica& replica, const protocol::Heartbeat& standing);
  void OnHeartbeat(const Context& context, Replica& replica, const protocol::Heartbeat& beat);
  void OnReady(const Context& context, Replica& replica, const protocol::Ready& ready);
  void OnExit(const Context& context, const Replica& replica, const protocol::Exit& exit);
  void RemoveDead(const Context& context, const Replica& witness,
                  const std::vector<ReplicaName>& dead);
  void OnFailure(const Context& context, const Replica& reporter, protocol::FailureReport failure);
  void Resume(const Context& context, Replica& replica);
  void Revoke(const Context& context, const std::string& reason);
  void Advance(const Context& context);
  void AdvanceSoon(const Context& context);
  // What the rules say now, once the last quorum's failure has been taken into account.
  Decision Deliberate(const Context& context, Situation& situation);
  void AnswerHandovers(const Context& context, int min_replicas);
  void Decline(const Context& context, Replica& replica, const std::string& reason);
  void Install(const Context& context, Decision decision);
  void AskForChange(const Context& context, const Selection& next);

  // Telling how things stand, in job_status.cc.
  void ExplainWait(const Context& context);
  void CountSteps(const Replica& replica, const std::optional<Version>& reported);
  void UpdateHistory(const Context& context);
  Phase PhaseOf(const Replica& replica) const;

  // The replica whose layout and limits are the job's. Null until one has a layout.
  const Replica* Reference() const;
  Replica* OwnerOf(const ReplicaName& name);
  void Log(const Context& context, const std::string& line);
  // Logs `line`, and keeps it as a reason for the next quorum.
  void Note(const Context& context, const std::string& line);

  const std::string name_;
  absl::Time reconnect_until_;
  absl::Time forget_at_;

  std::map<SessionId, Replica> replicas_;
  std::map<ReplicaName, SessionId> owners_;

  std::optional<LatestQuorum> quorum_;
  uint64_t highest_counter_ = 0;
  Step known_step_;
  Departed departed_;
  FaultTracker faults_;
  FaultSearch search_;
  Handovers handovers_;
  std::map<SessionId, std::string> standby_;  // Why each of these is passed over.

  std::vector<std::string> causes_;
  std::string waiting_;
  std::string logged_waiting_;
  absl::Time explain_at_ = absl::InfinitePast();
  JobHistory history_;

  std::set<Run> runs_;  // Those that have taken part since the job last finished.
  bool has_finished_ = false;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_JOB_H_
